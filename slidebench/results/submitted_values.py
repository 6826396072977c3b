"""This module reads the numbers in a file of submitted predictions, and checks its labels.

Columns are known by their names and never by their order. Where the names leave two readings, the
file's own labels may settle it, and otherwise it is refused.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, softmax

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold
from slidebench.cohort.labels import is_missing, meaning, number, numbers, yes_or_no
from slidebench.cohort.records import Partition
from slidebench.cohort.table import Row, normalise_name
from slidebench.errors import UserError, abbreviate
from slidebench.files import as_written
from slidebench.grouping import grouped
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import UNKNOWN
from slidebench.results.predictions import COLUMNS, FoldPredictions
from slidebench.specs.task import TaskSpec
from slidebench.stats.biomarkers import youden_thresholds
from slidebench.stats.metrics import Floats
from slidebench.terminal import log

_LABELS = ("label", "true_label", "y_true", "y")
_CALLS = ("predicted", "predicted_label", "y_hat")
_PROBABILITIES = ("score", "probability", "prob", "logit", "y_prob", "y_score", "prediction")
_VALUES = ("score", "prediction", "predicted", "pred", "y_pred", "y_hat")
_RISKS = ("risk", "risk_score", "hazard", "score")
_NO_LABELS = {*COLUMNS, "group", "cohort", "split", "seed", *_PROBABILITIES, *_VALUES, *_RISKS}
_CLASS_COLUMN = re.compile(r"(?:p|probs?|proba|probability|score|logits?)(?:[ _.:]+|(?=\d))(.+)")
_NUMBERED_NAME = re.compile(r"\d+[ _]+(.+)")
_ROUNDING = 0.005
"""A probability may be this far off, as it is at two decimals."""
_REVERSED_AT = 2.5
"""A score that is this many standard errors below chance may well be the wrong way round."""


@dataclass
class Entry:
    """An entry is one row of the file, with what has been found out about it."""

    row: Row
    name: str
    """This is its ID, as the file has it."""
    unit: int = -1
    target: str = ""
    k: int | None = None
    fold: int | None = None
    seed: int | None = None
    partition: Partition = Partition.TEST


@dataclass(frozen=True)
class Sheet:
    title: str
    header: Sequence[str]
    has_lines: bool
    """A DataFrame has none that its user could look up."""

    def at(self, entry: Entry) -> str:
        return f"{self.title}, line {entry.row.line}" if self.has_lines else self.title

    def find(self, *names: str, filled_in: Sequence[Entry] = ()) -> str | None:
        """Returns the first of these columns that the file has, if need be with a cell in use."""
        return next(iter(self.find_all(*names, filled_in=filled_in)), None)

    def find_all(self, *names: str, filled_in: Sequence[Entry] = ()) -> list[str]:
        wanted = dict.fromkeys(map(normalise_name, names))
        found = [c for name in wanted for c in self.header if normalise_name(c) == name]
        for column in found:
            # The table reader numbers a repeated name.
            if f"{column}.1" in self.header:
                raise UserError(f"{self.title} has two columns called '{column}'. Remove one.")
        return [c for c in found if not filled_in or any(e.row.cells[c] for e in filled_in)]

    def numbers(self, column: str, entries: Sequence[Entry]) -> Floats:
        values, others = np.empty(len(entries)), {}
        for place, entry in enumerate(entries):
            try:
                values[place] = float(entry.row.cells[column])
            except ValueError:  # It may have a decimal comma.
                others[place] = entry.row.cells[column]
        places = {text: self.at(entries[place]) for place, text in others.items()}
        known = numbers(column, {t: p for t, p in places.items() if number(t) is not None})
        for place, text in others.items():
            values[place] = known.get(text, math.nan) / (100 if text.endswith("%") else 1)
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            entry = entries[bad[0]]
            cell = f"'{entry.row.cells[column]}'" if entry.row.cells[column] else "empty or NaN"
            raise UserError(
                f"{self.at(entry)}: '{column}' is {cell} for '{entry.name}'. Every tested row "
                f"needs a finite number, and {len(bad)} have none."
            )
        return values


def read_outputs(
    sheet: Sheet, task: TaskSpec, design: Design, target: TargetData, entries: Sequence[Entry]
) -> Floats:
    """Returns [entries, outputs] as a protocol would give them, for any target but a panel."""
    (spec,) = (spec for spec in task.targets if spec.name == target.name)
    own = sheet.find_all(*spec.columns, filled_in=entries)
    # A column that is named as in the task's table may hold that table's cells.
    copied = [column for column in own if _is_copied(column, design, entries)]
    # Those must not be taken for predictions, even if the label's column is called `score`.
    sheet = replace(sheet, header=[column for column in sheet.header if column not in copied])
    own = [c for c in own if c not in copied and normalise_name(c) not in _NO_LABELS]
    usual = sheet.find_all(*_LABELS, filled_in=entries)
    if target.kind.has_classes:
        codes: dict[str, int] = {}
        for column in dict.fromkeys(own + usual):
            codes |= _check_classes(sheet, column, target, entries)
        outputs = _class_outputs(sheet, target, entries, codes)
        _check_calls(sheet, target, entries, outputs, codes)
        return outputs
    truth = target.labels[[entry.unit for entry in entries]].reshape(len(entries), -1)
    expected = dict.fromkeys(usual, truth[:, 0])
    if target.kind.has_times:
        expected |= dict.fromkeys(sheet.find_all("time", filled_in=entries), truth[:, 0])
        expected |= dict.fromkeys(sheet.find_all("event", filled_in=entries), truth[:, 1])
        status = truth[:, 1] if spec.event else 1 - truth[:, 1]
        expected |= {c: status for c in sheet.find_all(spec.columns[1]) if c in own}
    expected |= {c: truth[:, 0] for c in sheet.find_all(spec.columns[0]) if c in own}
    for column in expected:
        _check_numbers(sheet, column, entries, expected[column])
    names = _RISKS if target.kind.has_times else _VALUES
    if not (found := sheet.find(*names, filled_in=entries)):
        what = "higher for an earlier event" if target.kind.has_times else "the predicted value"
        raise UserError(f"{sheet.title} needs a column '{names[0]}' for '{target.title}': {what}.")
    outputs = sheet.numbers(found, entries)[:, None]
    is_bare = normalise_name(found) == "score"
    if target.kind.has_times and is_bare and _is_reversed(sheet, target, entries, outputs):
        raise UserError(
            f"{sheet.title}: a higher '{found}' goes with longer survival, as a predicted time "
            "would. If it is one, negate it. If it is a risk, call the column 'risk'."
        )
    return outputs


def panel_fit(
    sheet: Sheet,
    target: TargetData,
    fold: Fold,
    tested: Mapping[int, list[Entry]],
    validated: Mapping[int, list[Entry]],
) -> FoldPredictions:
    """Reads one fold's biomarkers. Their thresholds are those behind the file's own calls, or are
    chosen on its validation rows as `run` chooses them."""
    units = target.tested(fold)
    scores, calls = _panel_table(sheet, target, units.tolist(), tested)
    is_labelled = target.labels[units][:, target.counted] != UNKNOWN
    if (calls[is_labelled] != UNKNOWN).all():
        thresholds = np.where(calls == 1, scores, np.inf).min(axis=0)
        if len(mixed := np.flatnonzero(((calls == 0) & (scores >= thresholds)).any(axis=0))):
            name = target.outputs[target.counted[mixed[0]]]
            raise UserError(f"{sheet.title}: no one threshold gives 'predicted' for '{name}'.")
    elif any(cell for rows in validated.values() for cell in _panel_cells(sheet, target, rows[0])):
        own, _ = _panel_table(sheet, target, fold.validation.tolist(), validated)
        thresholds = youden_thresholds(target.labels[fold.validation][:, target.counted], own)
    else:
        raise UserError(
            f"{sheet.title}: each biomarker needs a threshold. Give scores for the val rows too, "
            "or give each test row a 0 or 1 under 'predicted'."
        )
    return FoldPredictions(units, scores, len(fold.train), thresholds, seed=fold.seed)


def _panel_cells(sheet: Sheet, target: TargetData, entry: Entry) -> list[str]:
    names = target.outputs[target.counted[0]], f"p_{target.outputs[target.counted[0]]}"
    return [entry.row.cells[column] for column in sheet.find_all(*_PROBABILITIES, *names)]


def _panel_table(
    sheet: Sheet, target: TargetData, units: list[int], given: Mapping[int, list[Entry]]
) -> tuple[Floats, Floats]:
    """Returns [units, biomarkers that count] of scores and of calls. A file has a row for each
    biomarker, or one row with a column for each."""
    labels, place_of = target.labels[units][:, target.counted], {u: i for i, u in enumerate(units)}
    scores, calls = np.full(labels.shape, np.nan), np.full(labels.shape, float(UNKNOWN))
    entries = [entry for unit in units for entry in given.get(unit, ())]
    by_name = grouped(entries, lambda entry: normalise_name(entry.target))
    score, call, label = (sheet.find(*names) for names in (_PROBABILITIES, _CALLS, _LABELS))
    by_column = {normalise_name(column): column for column in sheet.header}
    for place, name in enumerate(target.outputs[position] for position in target.counted):
        key = normalise_name(name)
        is_long = key in by_name
        own = by_name.get(key) or by_name.get(normalise_name(target.name), [])
        column = score if is_long else by_column.get(f"p_{key}") or by_column.get(key)
        own = [entry for entry in own if labels[place_of[entry.unit], place] != UNKNOWN]
        rows = [place_of[entry.unit] for entry in own]
        if not column or len(set(rows)) < (labels[:, place] != UNKNOWN).sum():
            raise UserError(
                f"{sheet.title} lacks predictions for '{name}'. Give each unit a row with that "
                f"'target' and a 'score', or add a column 'p_{name}'."
            )
        if len(set(rows)) < len(rows):
            raise UserError(f"{sheet.title} predicts '{name}' twice for a unit in one fold.")
        scores[rows, place] = _probabilities(sheet, [column], own)[:, 0]
        if is_long and label and any(entry.row.cells[label] for entry in own):
            _check_numbers(sheet, label, own, labels[rows, place])
        if is_long and call:
            said = (yes_or_no(meaning(entry.row.cells[call])) for entry in own)
            calls[rows, place] = [UNKNOWN if yes is None else yes for yes in said]
    return np.nan_to_num(scores), calls


def _is_copied(column: str, design: Design, entries: Sequence[Entry]) -> bool:
    def agrees(entry: Entry) -> bool:
        cell, key = as_written(entry.row.cells[column]), normalise_name(column)
        return is_missing(cell) or any(
            normalise_name(name) == key and meaning(text) == meaning(cell)
            for record in design.units[entry.unit].records
            for name, text in record.cells.items()
        )

    return all(map(agrees, entries))


def _contradiction(sheet: Sheet, column: str, entry: Entry, label: object) -> UserError:
    return UserError(
        f"{sheet.at(entry)}: '{column}' is '{entry.row.cells[column]}' for '{entry.name}', and the "
        f"task's label is '{label}'. The rows may be out of step with their IDs, or the labels "
        "may be of another version or coding. Correct the file, or remove that column."
    )


def _check_numbers(sheet: Sheet, column: str, entries: Sequence[Entry], truth: Floats) -> None:
    for entry, label in zip(entries, truth.tolist(), strict=True):
        if is_missing(cell := entry.row.cells[column]):
            continue
        if (value := number(cell)) is None and (yes := yes_or_no(meaning(cell))) is not None:
            value = float(yes)
        if value is None or not math.isclose(value, label, rel_tol=1e-3, abs_tol=_ROUNDING):
            raise _contradiction(sheet, column, entry, f"{label:g}")


def _class_of(text: str, target: TargetData) -> int | None:
    key, names = meaning(text), [meaning(name) for name in target.outputs]
    if key in names:
        return names.index(key)
    spaced = [name.replace("_", " ") for name in names]
    if spaced.count(key.replace("_", " ")) == 1:
        return spaced.index(key.replace("_", " "))
    answers = [yes_or_no(name) for name in names]
    is_yes_or_no = len(answers) == 2 and set(answers) == {False, True} and not key.isdecimal()
    return answers.index(yes_or_no(key)) if is_yes_or_no and yes_or_no(key) is not None else None


def _check_classes(
    sheet: Sheet, column: str, target: TargetData, entries: Sequence[Entry]
) -> dict[str, int]:
    """Checks a column of labels. If it holds codes, it returns the class that each stands for."""
    cells = [(e, as_written(e.row.cells[column])) for e in entries if e.row.cells[column]]
    named = {text: _class_of(text, target) for text in {text for _, text in cells}}
    are_codes = None in named.values() and all(meaning(text).isdecimal() for text in named)
    codes: dict[str, int] = {}
    code_of: dict[int, str] = {}
    for entry, text in cells:
        label, code = int(target.labels[entry.unit]), meaning(text)
        if are_codes:
            agrees = (
                codes.setdefault(code, label) == label and code_of.setdefault(label, code) == code
            )
        else:
            agrees = named[text] == label or is_missing(text)
        if not agrees:
            raise _contradiction(sheet, column, entry, target.outputs[label])
    return codes


def _class_columns(
    sheet: Sheet, target: TargetData, entries: Sequence[Entry], codes: Mapping[str, int]
) -> dict[int, str]:
    """Returns the column of each class that has one, as in p_LUAD, prob_0_LUAD, LUAD or p_0."""
    found: dict[int, str] = {}
    unnamed = []
    for column in sheet.find_all(*sheet.header, filled_in=entries):
        is_bare = meaning(column) in map(meaning, target.outputs)
        prefixed = None if is_bare else _CLASS_COLUMN.fullmatch(normalise_name(column))
        text = prefixed[1] if prefixed else column
        if not (is_bare or prefixed) or normalise_name(column) in (*COLUMNS, *_LABELS, "event"):
            continue
        index = codes.get(text) if codes and text.isdecimal() else _class_of(text, target)
        if index is None and prefixed and (numbered := _NUMBERED_NAME.fullmatch(text)):
            index = _class_of(numbered[1], target)
        if index is None and prefixed and text.isdecimal():
            unnamed.append(column)
        elif index is not None and found.setdefault(index, column) != column:
            raise UserError(
                f"{sheet.title}: both '{found[index]}' and '{column}' may hold the probability of "
                f"'{target.outputs[index]}'. Remove one."
            )
    if unnamed and len(found) < target.classes:
        names = abbreviate((f"'p_{name}'" for name in target.outputs), 3)
        raise UserError(
            f"{sheet.title} numbers its classes ({abbreviate(unnamed, 3)}), and their order could "
            f"be any. Name each column after its class: {names}."
        )
    return found


def _class_outputs(
    sheet: Sheet, target: TargetData, entries: Sequence[Entry], codes: Mapping[str, int]
) -> Floats:
    columns, names = _class_columns(sheet, target, entries, codes), target.outputs
    if len(columns) == len(names):
        return _probabilities(sheet, [columns[index] for index in range(len(names))], entries)
    bare = sheet.find(*_PROBABILITIES, filled_in=entries)
    if len(names) > 2 or not (columns or (bare and target.kind.has_positive)):
        lacking = abbreviate((f"'p_{n}'" for i, n in enumerate(names) if i not in columns), 3)
        short = f", or only 'score' for '{names[1]}'" if target.kind.has_positive else ""
        raise UserError(
            f"{sheet.title} needs each class's probability for '{target.title}'. Add the columns "
            f"{lacking}{short}."
        )
    index, column = next(iter(columns.items()), (1, str(bare)))
    given = _probabilities(sheet, [column], entries)[:, 0]
    outputs = np.column_stack([1 - given, given] if index else [given, 1 - given])
    if not columns and (codes.get("1") == 0 or _is_reversed(sheet, target, entries, outputs)):
        sign = f"its label 1 is '{names[0]}'" if codes.get("1") == 0 else "is far worse than chance"
        raise UserError(
            f"{sheet.title}: '{column}' would be read as the probability of '{names[1]}', the "
            f"task's positive class, but {sign}. Say which it is by calling the column "
            f"'p_{names[0]}' or 'p_{names[1]}'."
        )
    return outputs


def _probabilities(sheet: Sheet, columns: Sequence[str], entries: Sequence[Entry]) -> Floats:
    """Returns [entries, columns]. Several columns are all of a target's classes."""
    values = np.column_stack([sheet.numbers(column, entries) for column in columns])
    if all(normalise_name(column).startswith("logit") for column in columns):
        return np.asarray(softmax(values, axis=1) if len(columns) > 1 else expit(values))
    advice = (
        "If these are logits, call the columns 'logit_CLASS', or the only one 'logit'. Divide "
        "percentages by 100."
    )
    if len(outside := np.argwhere((values < 0) | (values > 1 + 1e-6))):
        entry, column = entries[outside[0, 0]], columns[outside[0, 1]]
        raise UserError(
            f"{sheet.at(entry)}: '{column}' is {entry.row.cells[column]} for '{entry.name}', which "
            f"is no probability. {advice}"
        )
    sums = values.sum(axis=1)
    if len(columns) > 1 and len(
        off := np.flatnonzero(abs(sums - 1) > 1.01 * _ROUNDING * len(columns))
    ):
        entry = entries[off[0]]
        raise UserError(
            f"{sheet.at(entry)}: the probabilities of '{entry.name}' add up to {sums[off[0]]:.3g}. "
            f"They must add up to 1 over the task's {len(columns)} classes. {advice}"
        )
    return values


def _is_reversed(
    sheet: Sheet, target: TargetData, entries: Sequence[Entry], outputs: Floats
) -> bool:
    """A result's own predictions.csv is known to be the right way round."""
    if set(COLUMNS) <= set(sheet.header) or not target.kind.concordance:
        return False
    units, firsts = np.unique([entry.unit for entry in entries], return_index=True)
    labels, function = target.labels[units], load_code(target.kind.concordance.function)
    value = function(labels, outputs[firsts], np.ones((1, len(units))))[0]
    # No concordance has a larger standard error by chance.
    error = 1 / math.sqrt(6 * max(target.kind.count_events(labels), 1))
    return bool(value < 0.5 - _REVERSED_AT * error)


def _check_calls(
    sheet: Sheet,
    target: TargetData,
    entries: Sequence[Entry],
    outputs: Floats,
    codes: Mapping[str, int],
) -> None:
    """The likeliest class is the one that counts, so a file's own calls only serve as a check."""
    if not (column := sheet.find(*_CALLS, filled_in=entries)):
        return
    cells = [as_written(entry.row.cells[column]) for entry in entries]
    named = {cell: codes.get(meaning(cell), _class_of(cell, target)) for cell in set(cells)}
    calls = [(row, named[cell]) for row, cell in enumerate(cells) if named[cell] is not None]
    others = sum(outputs[row, call] < outputs[row].max() for row, call in calls)
    if others * 2 > len(calls):
        raise UserError(
            f"{sheet.title}: '{column}' is not the likeliest class in {others} of {len(calls)} "
            "rows, so the probabilities may be under the wrong classes' names. Correct the names, "
            "or remove that column."
        )
    if others:
        log.warning(
            "'%s' is not the likeliest class in %d row(s), and is not used.", column, others
        )
