"""One description for each subject: the user's, else the LLM's, else one built from UniProt."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from slidebench.cache.store import Cache
from slidebench.errors import UserError, some
from slidebench.progress import log
from slidebench_plugins.knowledge import llm, wording
from slidebench_plugins.knowledge.description_file import (
    TEMPLATE,
    Description,
    add_descriptions,
    key_of_subject,
    read_descriptions,
)
from slidebench_plugins.knowledge.entries import Entry
from slidebench_plugins.knowledge.pretrained import public_name
from slidebench_plugins.knowledge.replies import salvage
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.wording import Subject


def file_of(settings: Settings) -> Path:
    return settings.descriptions or Cache().root / "descriptions.tsv"


def describe(
    subjects: Sequence[Subject], entries: Mapping[str, Entry], settings: Settings, device: str
) -> tuple[list[str], str]:
    """The texts, and a note on who wrote how many."""
    if settings.descriptions and not settings.descriptions.exists():
        log.warning("%s does not exist, so the descriptions start afresh.", settings.descriptions)
    chosen = saved_descriptions(subjects, settings)
    if settings.llm:
        lacking = [subject for subject in subjects if subject not in chosen]
        prompts = [wording.description_prompt(s, entries[s.gene]) for s in lacking]
        texts = llm.ask(prompts, settings, device)
    else:
        # Built afresh, so that they follow the UniProt files of this run.
        lacking = [s for s in subjects if s not in chosen or _is_template(chosen[s])]
        texts = [wording.description(s, entries[s.gene]) for s in lacking]
    made = (
        Description.generated(subject, text, _source(settings))
        for subject, text in zip(lacking, texts, strict=True)
    )
    if new := {row.subject: row for row in made if row != chosen.get(row.subject)}:
        add_descriptions(file_of(settings), new.values())
    if subjects:
        log.info(
            "The biomarker descriptions are in %s, where they can be edited", file_of(settings)
        )
    rows = [new.get(subject) or chosen[subject] for subject in subjects]
    authors = sorted(Counter(map(_author, rows)).items())
    counts = "; ".join(f"{count:,} {author}" for author, count in authors)
    return [row.text for row in rows], f"Biomarker descriptions: {counts or 'none'}."


def are_all_written(subjects: Sequence[Subject], settings: Settings) -> bool:
    """Then UniProt is not needed, and a shared file serves on a node without a network."""
    saved = saved_descriptions(subjects, settings)
    return all(subject in saved and not _is_template(saved[subject]) for subject in subjects)


def saved_descriptions(
    subjects: Sequence[Subject], settings: Settings
) -> dict[Subject, Description]:
    """The best row that this run may use, for each subject that has one."""
    path, wanted = file_of(settings), _source(settings)
    # Without an LLM, any LLM's rows serve, but only from a file that the user named: in the
    # cache's file they would make the result depend on earlier runs.
    takes_any = bool(settings.descriptions) and not settings.llm
    rows = defaultdict(list)
    for row in read_descriptions(path):
        if row.text:
            rows[key_of_subject(row.subject)].append(row)
    chosen, cut_off = {}, []
    for subject in subjects:
        candidates = rows[key_of_subject(subject)]
        edited = [row for row in candidates if row.is_edited]
        if len({row.text for row in edited}) > 1:
            raise UserError(
                f"{path} has {len(edited)} edited rows for {' '.join(subject)}. Keep one."
            )
        if usable := edited or [row for row in candidates if takes_any or row.source == wanted]:
            best = min(usable, key=lambda row: (row.source == TEMPLATE, row.source))
            if not best.is_unchecked:
                chosen[subject] = best
            elif text := salvage(best.text, settings):
                chosen[subject] = Description.generated(best.subject, text, best.source)
            else:
                cut_off.append(" ".join(subject).strip())
    if cut_off and not settings.llm:
        raise UserError(
            f"{path} has descriptions that were cut off: {some(cut_off)}. Add `--set llm=NAME` to "
            "have them written again, or else edit or delete those rows."
        )
    return chosen


def _source(settings: Settings) -> str:
    """Goes into a file that is shared, so a local model is named without its parent folders."""
    if not settings.llm:
        return TEMPLATE
    return settings.llm if public_name(settings.llm) == settings.llm else Path(settings.llm).name


def _is_template(row: Description) -> bool:
    return row.source == TEMPLATE and not row.is_edited


def _author(row: Description) -> str:
    if row.is_edited:
        return "edited or supplied by the user"
    if row.source == TEMPLATE:
        return "built from the UniProt entry, without an LLM"
    return f"written by {public_name(row.source)}"
