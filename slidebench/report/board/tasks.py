"""One task's columns, from the records that share its design."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from slidebench.cohort.design import title_of
from slidebench.errors import UserError
from slidebench.grouping import grouped
from slidebench.report.board.comparing import contamination, letters_of, sources_of, t_family
from slidebench.report.board.model import BiomarkerComparison, Column, Entry, Result, Task
from slidebench.results.evidence import evidence_of
from slidebench.results.record import TISSUE, BiomarkerScores, EvidencedScore, ResultRecord
from slidebench.stats.metrics import Floats, mean_of_defined
from slidebench.stats.paired import LEVEL, Evidence, one_sided_verdicts, pair_contrasts
from slidebench.targets.metrics import BALANCED_ACCURACY

# @@ Comparisons biomarker by biomarker.


_PAPERS_METRIC = BALANCED_ACCURACY.name

_Tested = tuple[list[str], Floats, str, str]
"""The rows; [difference, margin, verdict][pairs of rows][biomarkers], with NaN for those that have
no test; what the margin is; and the test's name."""


def biomarker_comparisons(
    columns: Sequence[Column], records: Mapping[str, ResultRecord], paper_statistics: bool
) -> Iterator[BiomarkerComparison]:
    for column in (c for c in columns if c.ranked or c.metric == _PAPERS_METRIC):
        record = records[column.entries[0].row]
        design = next((t for t in record.targets if t.name == column.target and t.groups), None)
        if design is None or column.group not in design.groups:
            continue
        members = design.groups[column.group]
        test = _papers_tests if paper_statistics else _calibrated_tests
        if found := test(*_recorded(column, records), members):
            rows, table, margin_name, test_name = found
            names = np.array(design.outputs, object)[members]
            for (a, b), own in zip(combinations(rows, 2), table.swapaxes(0, 1), strict=True):
                if (is_tested := np.isfinite(own[0])).any():
                    differences, margins, verdicts = own[:, is_tested]
                    yield BiomarkerComparison(
                        a=a,
                        b=b,
                        metric=column.metric,
                        k=column.k,
                        group=column.group,
                        biomarkers=names[is_tested].tolist(),
                        differences=differences,
                        margins=margins,
                        margin_name=margin_name,
                        verdicts=verdicts.astype(np.int8),
                        test=test_name,
                    )


def _recorded(
    column: Column, records: Mapping[str, ResultRecord]
) -> tuple[dict[str, EvidencedScore], dict[str, BiomarkerScores]]:
    """By row: the mean over the group's biomarkers, and each biomarker's own scores."""
    scores, tables = {}, {}
    for row in (entry.row for entry in column.entries):
        for score in records[row].scores:
            if (score.metric, score.k, score.group) == (column.metric, column.k, column.group):
                scores[row] = score
        for table in records[row].biomarker_scores:
            if (table.metric, table.k) == (column.metric, column.k):
                tables[row] = table
    return scores, tables


def _calibrated_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _Tested | None:
    rows = [row for row, table in tables.items() if table.evidence]
    if len(rows) < 2:
        return None
    whole, contrasts = evidence_of([scores[row] for row in rows]), pair_contrasts(len(rows))
    table = np.full((3, len(contrasts), len(members)), np.nan)
    own = biomarker_evidence(whole, [tables[row] for row in rows], members)
    for place, evidence in own.items():
        found = evidence.estimate(contrasts)
        verdicts = np.sign(found.values) * (found.p < LEVEL)
        table[..., place] = found.values, found.interval[1] - found.values, verdicts
    return rows, table, "its 95% interval", whole.test


def biomarker_evidence(
    whole: Evidence, tables: Sequence[BiomarkerScores], members: Sequence[int]
) -> dict[int, Evidence]:
    """By place in `members`, for those that have a test. `whole` is the evidence of their mean."""
    values = np.array([table.values for table in tables], float)
    by_position = [{each.position: each for each in table.evidence} for table in tables]
    found = {}
    for place, position in enumerate(members):
        own = [known[position] for known in by_position if position in known]
        if len(own) == len(tables):
            halves = [each.half_samples for each in own]
            found[place] = replace(
                whole,
                values=values[..., position].mean(axis=1),
                folds=None if whole.folds is None else values[..., position],
                replicates=np.array([each.replicates for each in own], float),
                half_samples=None if None in halves else np.array(halves),
                least_margin=own[0].least_margin,
                margins=None,
            )
    return found


def _papers_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _Tested | None:
    # Where k takes the whole pool all draws are one, and any difference would pass the test.
    if len(tables) < 2 or all(len(set(score.folds or ())) < 2 for score in scores.values()):
        return None
    ratio = next(iter(scores.values())).test_to_train
    values = [np.array(table.values, float)[:, members] for table in tables.values()]
    by_pair = [
        (mean_of_defined(d), d.std(axis=0, ddof=1), one_sided_verdicts(d, ratio))
        for d in (a - b for a, b in combinations(values, 2))
    ]
    test = "corrected resampled t-test" if ratio else "paired t-test over draws"
    name = f"one-sided {test}, as in the MARBLE paper"
    return list(tables), np.swapaxes(by_pair, 0, 1), "one standard deviation over the draws", name


@dataclass(frozen=True)
class Scored:
    """A column with what suites need to pool it."""

    column: Column
    evidence: Evidence
    """In the order of the column's entries."""
    resamples: str
    population: str
    sources: list[str]
    biomarker_group: str | None


def build_task(
    title: str, records: Mapping[str, ResultRecord], paper_statistics: bool
) -> tuple[Task, list[Scored]]:
    """`records` is by row."""
    _refuse_replaced_inputs(title, records)
    _refuse_other_tissue(title, records)
    scores = [(row, score) for row, record in records.items() for score in record.scores]
    lots = grouped(scores, lambda each: each[1].key)
    scored = [_scored(title, dict(lot), records) for lot in lots.values()]
    columns, first = [each.column for each in scored], next(iter(records.values()))
    spec = first.specs.get("task")
    task = Task(
        title=title,
        name=first.task,
        description=str(spec.get("description", "")) if isinstance(spec, dict) else "",
        seed=first.seed,
        design=first.digests["design"],
        synthetic=first.synthetic,
        caveat=" ".join(dict.fromkeys(r.caveat for r in records.values() if r.caveat)),
        source=list(dict.fromkeys(source for each in scored for source in each.sources)),
        columns=columns,
        results=[
            Result(row, shlex.join(["slidebench", *record.command]), record.site_effects, record)
            for row, record in records.items()
        ],
        biomarkers=list(biomarker_comparisons(columns, records, paper_statistics)),
    )
    return task, scored


def _scored(
    task: str, scores: Mapping[str, EvidencedScore], records: Mapping[str, ResultRecord]
) -> Scored:
    first = next(iter(scores.values()))
    _refuse_unpaired(task, scores)
    metric = records[next(iter(scores))].metrics[first.metric]
    rows = sorted(scores, key=lambda row: (-metric.sign * scores[row].value, row))
    evidence = evidence_of([scores[row] for row in rows])
    contrasts, fold_tests = pair_contrasts(len(rows)), []
    comparisons = t_family(rows, evidence.test, evidence.estimate(contrasts), metric)
    if evidence.training_shares is not None:
        over_folds = replace(evidence, training_shares=None)
        fold_tests = t_family(rows, over_folds.test, over_folds.estimate(contrasts), metric)
    # A source that one record states holds for all: they tested the same patients.
    stated = (sources_of(records[row].provenance, first.cohort) for row in scores)
    sources = list(dict.fromkeys(source for each in stated for source in each))
    entries = [
        Entry(
            row,
            scores[row].value,
            scores[row].ci_low,
            scores[row].ci_high,
            scores[row].folds,
            letters,
            contamination(records[row].provenance.trained_on, sources),
        )
        for row, letters in zip(rows, letters_of(rows, comparisons), strict=True)
    ]
    targets = records[rows[0]].targets
    is_panel = any(target.groups and target.name == first.target for target in targets)
    name = f"{first.target}, {first.group}" if is_panel else title_of(first.target, first.group)
    column = Column(
        task=task,
        title=", ".join(filter(None, [name, first.cohort, f"k={first.k}" * bool(first.k)])),
        **first.model_dump(include={"target", "metric", "k", "group", "cohort", "n", "interval"}),
        definition=metric,
        ranked=any(score.ranked for score in scores.values()),
        entries=entries,
        comparisons=comparisons,
        fold_tests=fold_tests,
    )
    resamples = " ".join(sorted({score.resamples for score in scores.values()}))
    group = first.group if is_panel else None
    return Scored(column, evidence, resamples, first.population, sources, group)


def _refuse_replaced_inputs(task: str, records: Mapping[str, ResultRecord]) -> None:
    """Rows that name the same features must have had the same features."""
    first: dict[tuple[str, str], tuple[str, str]] = {}
    for row, record in sorted(records.items(), key=lambda item: item[1].created):
        for source, digest in _inputs_of(record):
            earlier, theirs = first.setdefault(source, (row, digest))
            if theirs != digest:
                raise UserError(
                    f"On '{task}', '{earlier}' and '{row}' both read '{source[0]}', but its "
                    f"features, slides or weights changed in between. Run '{earlier}' again, or "
                    "give the new features another name."
                )


def _refuse_other_tissue(task: str, records: Mapping[str, ResultRecord]) -> None:
    """An encoder that saw pen ink, or only the tumour, would be ranked for that."""
    extracted = [row for row, record in records.items() if _has_extracted_input(record)]
    extracted.sort(key=lambda row: (TISSUE in records[row].digests, records[row].created))
    for row in extracted:
        if records[row].digests.get(TISSUE) != records[extracted[-1]].digests.get(TISSUE):
            raise UserError(
                f"On '{task}', the tiles of '{row}' and '{extracted[-1]}' were chosen by different "
                f"tissue rules or masks. Run '{row}' again where the slides are, which encodes "
                "only the tiles that it lacks, or give the task with masks its own `name:`."
            )


def _has_extracted_input(record: ResultRecord) -> bool:
    inputs = record.specs.get("inputs")
    return isinstance(inputs, list) and any(
        isinstance(spec, dict) and "imported" not in spec for spec in inputs
    )


def _inputs_of(record: ResultRecord) -> Iterator[tuple[tuple[str, str], str]]:
    yield from (((name, "each"), digest) for name, digest in record.input_digests.items())
    # This is all that versions 1 and 2 have. For extracted features it covers the precision too.
    inputs = record.specs.get("inputs")
    if isinstance(inputs, list) and "features" in record.digests:
        names = [
            str(each["name"]) for each in inputs if isinstance(each, dict) and "imported" in each
        ]
        if len(names) == len(inputs):
            yield ("+".join(names), "together"), record.digests["features"]


def _refuse_unpaired(task: str, scores: Mapping[str, EvidencedScore]) -> None:
    def shape(row: str) -> tuple[object, ...]:
        s = scores[row]
        return s.design, s.n, len(s.folds or ()), s.test_to_train is None

    if len(shapes := grouped(scores, shape)) > 1:
        a, b, *_ = (rows[0] for rows in shapes.values())
        raise UserError(
            f"On '{task}', '{a}' and '{b}' state the same design but differ in the patients or "
            f"folds of '{scores[a].target}'. Run both again with one version of slidebench."
        )
