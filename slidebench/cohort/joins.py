"""A further file whose columns are added to a table's rows."""

from collections.abc import Callable, Mapping
from pathlib import Path

from slidebench.cohort.id_cells import patient_in
from slidebench.cohort.labels import meaning
from slidebench.cohort.table import Row, read_table
from slidebench.errors import UserError
from slidebench.filenames import without_suffix
from slidebench.genomics.tcga import sample_key
from slidebench.specs.tables import Join

_COMPARABLE: dict[str, Callable[[str], str]] = {
    "slide": without_suffix,
    "sample": sample_key,
    "patient": patient_in,
}


class Joined:
    def __init__(self, join: Join, path: Path, named_at: Callable[[str], str] | None) -> None:
        self.join, self._path = join, path
        ((self._role, key),) = join.keys.items()
        self._rows: dict[str, Row] = {}
        self._asked: set[str] = set()
        rows = read_table(path, [key, *join.columns], (), join.sheet, named_at)
        for row in (row for row in rows if _COMPARABLE[self._role](row.cells[key])):
            earlier = self._rows.setdefault(_COMPARABLE[self._role](row.cells[key]), row)
            if any(meaning(earlier.cells[c]) != meaning(row.cells[c]) for c in join.columns):
                raise UserError(
                    f"{path}: lines {earlier.line} and {row.line} give '{row.cells[key]}' "
                    f"different values. Keep one row a {self._role}."
                )

    def cells_for(self, ids: Mapping[str, str]) -> dict[str, str]:
        name = _COMPARABLE[self._role](ids.get(self._role, ids["slide"]))
        self._asked.add(name)
        row = self._rows.get(name)
        return {column: row.cells[column] for column in self.join.columns} if row else {}

    def refuse_poor_match(self) -> None:
        asked, offered = self._asked - {""}, self._rows.keys()
        if (matched := len(asked & offered)) * 2 < max(1, min(len(asked), len(offered))):
            raise UserError(
                f"Only {matched} of the table's {len(asked)} {self._role} IDs are in {self._path}. "
                f"It has, for example, '{min(offered - asked, default='')}', and the table "
                f"'{min(asked - offered, default='')}'."
            )
