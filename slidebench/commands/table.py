"""The `table` command writes the main table of a paper."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from slidebench.errors import UserError, abbreviate, raise_all, suggest
from slidebench.files import as_path
from slidebench.report.board.build import build_board
from slidebench.report.board.model import Board, Column, Row
from slidebench.report.choosing import Names, listed, matching
from slidebench.report.main_table import SUFFIXES, MainTable, make_main_table
from slidebench.report.results import Places, folders_of
from slidebench.results.reading import read_records
from slidebench.results.record import ResultRecord
from slidebench.terminal import log


def table(
    results: Places,
    out: Path | str | None = None,
    *,
    reference: str | None = None,
    rename: Mapping[str, str] | Names = (),
    tasks: Names = (),
    targets: Names = (),
    encoders: Names = (),
    metrics: Names = (),
    k: Sequence[int] | int = (),
) -> MainTable:
    """Returns the table of encoders by tasks, and writes it to a .tex, .md or .csv file `out`.

    The arguments are those of `slidebench table`. `rename` maps names to display names, or holds
    texts of the form OLD=NEW.
    """
    file = None if out is None else as_path(out, "`out`")
    if file and (file.suffix.lower() not in SUFFIXES or file.is_dir()):
        raise UserError(f"--out must be a file that ends in .tex, .md or .csv, and {out} is not.")
    everything = list(read_records(folders_of(results)).values())
    task_names = matching("task", tasks, sorted({record.task for record in everything}))
    records = [record for record in everything if record.task in task_names]
    kept = set(matching("encoder", encoders, sorted({record.encoder for record in records})))
    kept |= {record.encoder for record in records if reference in _row_names(record)}
    board = build_board((record for record in records if record.encoder in kept), rank_tests=False)
    for note in board.notes:
        log.warning("%s", note)

    columns = _columns(board, task_names, targets, metrics, [k] if isinstance(k, int) else k)
    names = _display_names(rename, {*_names_in(everything), *board.rows, *board.tasks})
    for row in board.rows.values():
        if name := names.get(_with_protocol(row)):
            names.setdefault(row.name, name)
    reference = None if reference is None else _reference_row(reference, board, columns, names)
    made = make_main_table(board, columns, reference, names)
    if file:
        made.write(file)
        log.info("The table is in %s.", out)
    return made


def _row_names(row: ResultRecord | Row) -> tuple[str, str]:
    return row.encoder, _with_protocol(row)


def _with_protocol(row: ResultRecord | Row) -> str:
    return f"{row.encoder} ({row.protocol})"


def _names_in(records: Sequence[ResultRecord]) -> Iterator[str]:
    for record in records:
        yield from (record.task, *_row_names(record))
        for score in record.scores:
            yield from filter(None, (score.target, score.group, score.cohort))


def _columns(
    board: Board, tasks: Sequence[str], targets: Names, metrics: Names, sizes: Sequence[int]
) -> list[Column]:
    """Tasks come in the order in which they were named, and so do a target's metrics."""
    ordered = sorted(board.tasks.values(), key=lambda task: tasks.index(task.name))
    columns = [column for task in ordered for column in task.columns]
    names = set(matching("target", targets, (column.target for column in columns)))
    columns = [column for column in columns if column.target in names]
    if sizes:
        known = map(str, sorted({column.k for column in columns if column.k}))
        matching("k", [str(size) for size in sizes], known)
        columns = [column for column in columns if not column.k or column.k in sizes]
    if not metrics:
        return [column for column in columns if column.ranked]
    chosen = matching("metric", metrics, (column.metric for column in columns))
    by_target: dict[str, dict[str, Column]] = {}
    for column in columns:
        by_target.setdefault(f"{column.task}: {column.title}", {})[column.metric] = column
    if lacking := [title for title, own in by_target.items() if own.keys().isdisjoint(chosen)]:
        log.warning("Left out, for lack of %s: %s.", " or ".join(chosen), abbreviate(lacking))
    return [own[metric] for own in by_target.values() for metric in chosen if metric in own]


def _display_names(rename: Mapping[str, str] | Names, known: Collection[str]) -> dict[str, str]:
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    else:
        pairs = [_old_and_new(text, known) for text in listed(rename)]
    names, problems = {}, []
    for old, new in pairs:
        if not new.strip():
            problems.append(f"--rename gives '{old}' no new name. Write it as OLD=NEW.")
        elif old not in known:
            problems.append(
                f"--rename: no encoder, task, target, group or cohort is called '{old}'. "
                + suggest(old, sorted(known))
            )
        elif old in names:
            problems.append(f"--rename gives '{old}' twice. Keep one.")
        names[old] = new.strip()
    raise_all(problems)
    return names


def _old_and_new(text: str, known: Collection[str]) -> tuple[str, str]:
    """Both names may hold an equals sign, so the old one is the longest that is known."""
    if text in known or "=" not in text:
        return text, ""
    splits = [(text[:at].strip(), text[at + 1 :]) for at, char in enumerate(text) if char == "="]
    return next((pair for pair in reversed(splits) if pair[0] in known), splits[-1])


def _reference_row(
    reference: str, board: Board, columns: Sequence[Column], names: Mapping[str, str]
) -> str:
    shown = sorted({entry.row for column in columns for entry in column.entries})
    if reference in shown:
        return reference
    rows = [
        row.name
        for row in map(board.rows.__getitem__, shown)
        if reference in (*_row_names(row), names.get(row.name))
    ]
    if not rows:
        raise UserError(
            f"--reference '{reference}' has no score in this table. {suggest(reference, shown)}"
        )
    if len(rows) > 1:
        raise UserError(
            f"--reference '{reference}' has several rows. Name one: {abbreviate(rows)}."
        )
    return rows[0]
