"""This module says what a result may publish of its fits' reports and choices."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from slidebench.cohort.design import TargetData
from slidebench.evaluation.fitter import Fitted
from slidebench.plugin.interface import FitReport
from slidebench.results.record import FEWEST_DESCRIBED, FoldChoice, FoldReport, Tuning, publishable

_DIGITS = 4


def fold_reports(fitted: Fitted) -> Iterator[FoldReport]:
    patients = fitted.design.patients
    for target in fitted.design.targets:
        for (number, fold), report in zip(
            target.numbered_folds(), _reports(fitted, target), strict=True
        ):
            if report:
                offered = [patients[row] for row in fold.train_val.tolist()]
                yield FoldReport(
                    target=target.name,
                    group=target.group,
                    k=fold.k,
                    fold=number,
                    **_published(report, offered),
                )


def tuning_of(fitted: Fitted) -> Tuning | None:
    if not (fitted.encoder and fitted.choices):
        return None
    patients, choices = fitted.design.patients, []
    for target in fitted.encoder.fitted_targets(fitted.design):
        own = fitted.choices[target.title]
        for (number, fold), choice in zip(target.numbered_folds(), own, strict=True):
            few = _units_of_few([patients[row] for row in fold.train_val.tolist()])
            scores = choice.scores if choice.validation_units > few else ()
            choices.append(
                FoldChoice(
                    target=target.name,
                    group=target.group,
                    k=fold.k,
                    fold=number,
                    chosen=choice.candidate,
                    validation_metric=choice.metric,
                    validation_scores=list(map(_rounded, scores)),
                )
            )
    return Tuning(candidates=publishable([c.values for c in fitted.encoder.grid]), choices=choices)


def used_sizes(fitted: Fitted, target: TargetData) -> tuple[list[int], list[int]]:
    """Returns each fold's training and validation units, as reported or else as offered."""
    train, validation = [], []
    for fold, given in zip(target.folds, _reports(fitted, target), strict=True):
        report = given or FitReport()
        train.append(len(fold.train) if report.train_units is None else report.train_units)
        validated = report.validation_units
        validation.append(fold.given_validation if validated is None else validated)
    return train, validation


def unreported_notes(fitted: Fitted) -> list[str]:
    """Training usually holds some units out, so the sizes that were offered may mislead."""
    reports = [report for own in fitted.reports.values() for report in own]
    if not (fitted.encoder and fitted.encoder.protocol.trains_encoder and None in reports):
        return []
    return [
        f"{reports.count(None)} of {len(reports)} fits have no report, as when an earlier release "
        "cached them. They have no curves, and their sizes are those that the split offered."
    ]


def _reports(fitted: Fitted, target: TargetData) -> Sequence[FitReport | None]:
    return fitted.reports.get(target.title) or [None] * len(target.folds)


def _published(report: FitReport, patients: Sequence[str]) -> dict[str, Any]:
    """`patients` has an item for each unit that the protocol was offered."""
    few = _units_of_few(patients)
    fields = report.model_dump(include=set(FitReport.model_fields))
    fields.update(train_losses=(), validation_scores=(), validation_score=None)
    if (report.train_units or 0) > few:
        fields["train_losses"] = list(map(_rounded, report.train_losses))
    if (report.validation_units or 0) > few:
        fields["validation_scores"] = list(map(_rounded, report.validation_scores))
        fields["validation_score"] = _rounded(report.validation_score)
    return fields


def _units_of_few(patients: Sequence[str]) -> int:
    """A report counts units and does not say whose, so assume the patients who have the most."""
    return sum(units for _, units in Counter(patients).most_common(FEWEST_DESCRIBED - 1))


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.{_DIGITS}g}")
