"""This module reads a cohort's embeddings from a table: text, a workbook or parquet."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.labels import is_missing, number, numbers
from slidebench.cohort.table import HEADER_WITHIN, Line, filled_lines, is_workbook, long_readings
from slidebench.errors import UserError, abbreviate
from slidebench.features.bags import MIN_EMBEDDING_WIDTH
from slidebench.features.cohort_file import FeatureFile, Rows, as_id
from slidebench.files import check_unpacked
from slidebench.grouping import grouped

_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*)")
_NAME = re.compile(r"[^\W\d].*|\d*", re.DOTALL)
_UNNAMED = re.compile(r"Unnamed: \d+|__index_level_\d+__|index|\.\.\.1")
_PARQUET_BATCH_ROWS = 1024


def read_text_table(file: FeatureFile) -> Rows:
    header, lines = _header_and_lines(file)
    names = [name or f"Unnamed: {place}" for place, name in enumerate(header)]
    rows = filled_lines(file.path, header, lines)
    if not (top := list(islice(rows, HEADER_WITHIN))):
        raise UserError(f"The table {file.path} has a header and no rows.")
    numeric = [
        name
        for place, name in enumerate(names)
        if any(place < len(cells) and _is_number(cells[place]) for _, cells in top)
    ]
    columns = _feature_columns(file, names, numeric, ())
    place_of = {name: place for place, name in enumerate(names)}
    places = [place_of[name] for name in columns]
    others: dict[str, list[str]] = {name: [] for name in _id_columns(file, names, columns)}
    content = bytearray()
    for line, cells in chain(top, rows):
        cells += [""] * (len(names) - len(cells))
        content += _vector(file, line, columns, [cells[place] for place in places]).data
        for name, column in others.items():
            column.append(cells[place_of[name]])
    values = np.frombuffer(content, np.float32).reshape(-1, len(columns))
    _refuse_label_at_an_end(file, columns, values)
    return Rows(_without_row_numbers(file, others), values)


def read_parquet(file: FeatureFile) -> Rows:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise UserError(
            f"Reading {file.path} needs pyarrow. Run `pip install pyarrow`, or save it as .csv."
        ) from error

    def axes(kind: Any) -> int | None:
        """Count the lists around a column's numbers. A column of anything else has None."""
        if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            inner = axes(kind.value_type)
            return None if inner is None else inner + 1
        return 0 if pa.types.is_floating(kind) or pa.types.is_integer(kind) else None

    try:
        # Without a buffer, a whole row group is held in memory beside its features.
        with pq.ParquetFile(file.path, buffer_size=2**16, pre_buffer=False) as table:
            check_unpacked(file.path, 4 * _value_count(table.metadata))
            schema = table.schema_arrow
            depth = {field.name: axes(field.type) for field in schema}
            numeric = [name for name in depth if depth[name] == 0]
            nested = [name for name in depth if depth[name] in (1, 2)]
            columns = _feature_columns(file, schema.names, numeric, nested)
            plain = [field.name for field in schema if not pa.types.is_nested(field.type)]
            cells = table.read(_id_columns(file, plain, columns)).to_pydict()
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False)
            values: list[NDArray[Any]] | NDArray[Any]
            if columns[0] in nested:
                rows = (row for batch in batches for row in batch.column(0))
                values = [_nested_row(file, row, depth[columns[0]] == 2) for row in rows]
            else:
                values = _side_by_side(batches, columns, table.metadata.num_rows)
                _refuse_label_at_an_end(file, columns, values)
    except pa.ArrowException as error:
        raise UserError(f"{file.path} is damaged, or is not a parquet file ({error}).") from error
    if not len(values):
        raise UserError(f"The table {file.path} has no rows.")
    ids = {name: list(map(as_id, column)) for name, column in cells.items()}
    return Rows(_without_row_numbers(file, ids), values)


def _header_and_lines(file: FeatureFile) -> tuple[list[str], Iterator[Line]]:
    """The header is the first line with the most names, which also settles the separator."""
    candidates = []
    for name, lines in long_readings(file.path).items():
        top = list(islice(lines, HEADER_WITHIN))
        counts = [len(set(filter(_NAME.fullmatch, cells))) for _, cells in top]
        if any(any(cells) for _, cells in top):
            at = counts.index(max(counts))
            candidates.append((counts[at], name, top[at][1], chain(top[at + 1 :], lines)))
    if not candidates:
        raise UserError(f"The table {file.path} is empty.")
    wide = [name for count, name, *_ in candidates if count >= MIN_EMBEDDING_WIDTH]
    if is_workbook(file.path) and len(wide) > 1:
        raise UserError(f"{file.path} has the sheets {abbreviate(wide)}. Save one as .csv.")
    _, _, header, rest = max(candidates, key=lambda candidate: candidate[0])
    return header, rest


def _feature_columns(
    file: FeatureFile, names: Sequence[str], numeric: Sequence[str], nested: Collection[str]
) -> list[str]:
    """Return the columns that the task names, or else the only run of numbered columns or column
    of lists. A column is never a feature merely because it holds numbers."""
    if file.spec.values:
        columns = [name for text in file.spec.values for name in _named(file, text, names)]
        usable = {*numeric, *(nested if len(columns) == 1 else ())}
        if unusable := [f"'{name}'" for name in columns if name not in usable]:
            raise UserError(f"{file.path}: {abbreviate(unusable)} is no column of plain numbers.")
    elif candidates := {name: [name] for name in nested} | _numbered_runs(numeric):
        chosen = file.choose_values(candidates)
        columns = candidates[chosen]
        unnumbered = set(numeric).difference(*candidates.values())
        if chosen not in nested and len(unnumbered) > len(columns):
            problem = f"most of its columns of numbers lie outside {chosen}."
            raise file.unclear(problem, "values", chosen)
    else:
        raise file.unclear(
            f"its header ({abbreviate(names)}) has no run of {MIN_EMBEDDING_WIDTH} or more "
            "numbered columns of numbers, such as f0, f1 and so on.",
            "values",
            "FIRST..LAST",
        )
    counts = Counter(names) + Counter(columns) - Counter(set(columns))
    if repeated := [f"'{name}'" for name in dict.fromkeys(columns) if counts[name] > 1]:
        raise UserError(f"{file.path}: the features have {abbreviate(repeated)} more than once.")
    file.refuse_labels(columns)
    return columns


def _numbered_runs(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the names that differ only in a number, each group in order and under its range."""
    parts = [found for name in names if (found := _NUMBERED.fullmatch(name))]
    runs = [
        [found[0] for found in sorted(alike, key=lambda found: int(found[2]))]
        for alike in grouped(parts, lambda found: (found[1], found[3])).values()
    ]
    return {f"{run[0]}..{run[-1]}": run for run in runs if len(run) >= MIN_EMBEDDING_WIDTH}


def _named(file: FeatureFile, text: str, names: Sequence[str]) -> list[str]:
    """Return one column, or those of `FIRST..LAST`: by number in a run, and else by place."""
    first, dots, last = (part.strip() for part in text.partition(".."))
    if text in names or not dots:
        first = last = text
    for end in (first, last):
        file.require("values", end, names)
    runs = (run for run in _numbered_runs(names).values() if first in run and last in run)
    among = next(runs, list(names))
    start, stop = sorted((among.index(first), among.index(last)))
    return among[start : stop + 1]


def _id_columns(file: FeatureFile, names: Sequence[str], features: Sequence[str]) -> list[str]:
    others = sorted(set(names) - set(features), key=names.index)
    if file.spec.ids:
        file.require("ids", file.spec.ids, others)
        return [file.spec.ids]
    # Another encoder's features may stand beside these.
    in_runs = {name for run in _numbered_runs(others).values() for name in run}
    return [name for name in others if name not in in_runs and name not in file.labels]


def _without_row_numbers(file: FeatureFile, ids: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """pandas and R write the rows' numbers too, which could pass for IDs."""
    numbering = [
        name
        for name, cells in ids.items()
        if _UNNAMED.fullmatch(name) and not file.spec.ids and all(map(str.isdigit, cells))
    ]
    if kept := {name: cells for name, cells in ids.items() if name not in numbering and any(cells)}:
        return kept
    if numbering:
        raise file.unclear("its only IDs may be the numbers of its rows.", "ids", numbering[0])
    raise UserError(f"{file.path} has no column of IDs beside the features.")


def _refuse_label_at_an_end(
    file: FeatureFile, columns: Sequence[str], values: NDArray[Any]
) -> None:
    """A label or an ID that was stacked beside the features gets a number as its name too."""
    if file.spec.values:
        return

    def is_whole(place: int) -> bool:
        known = values[np.isfinite(values[:, place]), place]
        return not (known % 1).any()

    fractional = (place for place in range(len(columns)) if not is_whole(place))
    if (start := next(fractional, None)) is None:
        return
    stop = next(place for place in reversed(range(len(columns))) if not is_whole(place))
    for place in (*range(start), *range(stop + 1, len(columns))):
        if len(np.unique(values[:, place])) > 1:
            problem = f"'{columns[place]}' holds only whole numbers, so it may be a label or an ID."
            raise file.unclear(problem, "values", f"{columns[start]}..{columns[stop]}")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return number(cell) is not None
    return True


def _vector(
    file: FeatureFile, line: int, columns: Sequence[str], cells: Sequence[str]
) -> NDArray[np.float32]:
    try:
        values = list(map(float, cells))
    except ValueError:
        place = f"{file.path}, line {line}"
        for column, cell in zip(columns, cells, strict=True):
            if not _is_number(cell) and not is_missing(cell):
                raise UserError(f"{place}: '{cell}' in '{column}' is not a number.") from None
        stated = numbers("features", {cell: place for cell in cells if number(cell) is not None})
        values = [stated.get(cell, np.nan) for cell in cells]
    return _float32(values)


def _float32(values: Any) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # The row is then left out as not finite.
        return np.array(values, np.float32)


def _value_count(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return sum(group.column(i).num_values for group in groups for i in range(group.num_columns))


def _side_by_side(batches: Iterator[Any], columns: Sequence[str], rows: int) -> NDArray[np.float32]:
    values, start = np.full((rows, len(columns)), np.nan, np.float32), 0
    for batch in batches:
        by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
        block = _float32([by_name[name].to_numpy(zero_copy_only=False) for name in columns])
        values[start : start + len(batch)] = block.T
        start += len(batch)
    return values


def _nested_row(file: FeatureFile, row: Any, has_lists: bool) -> NDArray[np.float32]:
    if not row.is_valid or not len(row):
        return _float32([])
    if not has_lists:
        return _float32(file.layers_of([row.values.to_numpy(zero_copy_only=False)]))
    if file.spec.layer is None:
        raise file.unclear(
            f"a row has {len(row)} vectors. If they are a model's layers, choose one, counting "
            "from 0. If they are tiles, choose `all`.",
            "layer",
            len(row) - 1,
        )
    # The other layers are dropped at once, since they would take many times the memory.
    chosen = file.layers_of(row.values)
    return _float32(list(chosen.to_numpy(zero_copy_only=False)))
