"""This module matches a table's slide IDs to the names of files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slidebench.cohort.table import normalise_name
from slidebench.errors import UserError, abbreviate, raise_all
from slidebench.filenames import without_suffix


class Names:
    """This index finds a name by itself or by the end of its path, with or without extension."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, set[str]] = defaultdict(set)
        self._any_case: dict[str, set[str]] = defaultdict(set)
        for name in names:
            parts = name.split("/")
            for start in range(len(parts)):
                tail = "/".join(parts[start:])
                bare = without_suffix(tail)
                # A feature file may keep its slide's extension, as in a.svs.h5.
                for form in {tail, bare, without_suffix(bare)}:
                    self._exact[form].add(name)
                    self._any_case[normalise_name(form)].add(name)

    def find(self, slide_id: str) -> set[str]:
        """Finds an ID exactly, or else in any letter case, or by the last part of its path."""
        last = slide_id.replace("\\", "/").rpartition("/")[2]
        found = self.exactly(slide_id) or _first(self._any_case, normalise_name(slide_id))
        # Only a file that lies in no folder: a/1.svs must not pass for b/1.svs.
        return found or {name for name in self.exactly(last) if "/" not in name}

    def exactly(self, slide_id: str) -> set[str]:
        return _first(self._exact, slide_id)


def _first(index: dict[str, set[str]], slide_id: str) -> set[str]:
    path = slide_id.replace("\\", "/").removeprefix("./")
    return index.get(path) or index.get(without_suffix(path)) or set()


def match(slide_ids: Sequence[str], names: Sequence[str], where: str) -> dict[str, str]:
    """Maps each ID to the name that it stands for. An ID that has none is left out."""
    matched = pair(slide_ids, names, where)
    if len(matched) * 2 < min(len(slide_ids), len(names)):
        raise too_few_match(slide_ids, names, where)
    return matched


def pair(slide_ids: Sequence[str], names: Sequence[str], where: str) -> dict[str, str]:
    """Works like `match`, however few IDs have a name."""
    index = Names(names)
    found = {slide_id: index.exactly(slide_id) for slide_id in slide_ids}
    taken = set().union(*found.values())
    found = {slide_id: hits or index.find(slide_id) - taken for slide_id, hits in found.items()}
    clashes = [
        f"The ID '{slide_id}' fits more than one entry in {where}: {abbreviate(sorted(hits))}. "
        "Remove one, or write the ID with its folder or extension."
        for slide_id, hits in found.items()
        if len(hits) > 1
    ]
    raise_all(clashes[:5])
    return {slide_id: hits.pop() for slide_id, hits in found.items() if hits}


def too_few_match(
    ids: Sequence[str], names: Sequence[str], where: str, role: str = "slide"
) -> UserError:
    matched = pair(ids, names, where)
    used = set(matched.values())
    return UserError(
        f"Only {len(matched)} of the table's {len(ids)} {role} IDs match the "
        f"{len(names)} entries in {where}. The table has, for example, "
        f"'{next((i for i in ids if i not in matched), '')}', and there it is "
        f"'{next((n for n in names if n not in used), '')}'. Check `columns.{role}`."
    )
