"""The protocol `linear-shared` is `linear`, with a panel's biomarkers learning from each other.

A fine-tuned encoder's biomarkers share all but the last layer, so it ranks patients for one that
has no positive in training. Separate probes cannot, and a table of both would rank the protocols.
Here each probe is shrunk towards the panel's mean probe, and the more the rarer its biomarker is.
"""

from dataclasses import replace

import numpy as np

from slidebench import Predictor, TrainingData
from slidebench.toolkit import row_aurocs
from slidebench_plugins.protocols.linear import (
    LogisticModel,
    class_counts,
    fit_logistic,
    fit_probe,
    has_both_classes,
    prevalence_logits,
    similarly_known,
)
from slidebench_plugins.protocols.logistic import Labels
from slidebench_plugins.protocols.penalised import Floats, fitted_rows

PRIOR_CASES = [0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000]
"""The mean probe counts as so many cases of a biomarker's rarer class. With 0 nothing is shared.
Of equally good ones, the first wins."""


def fit_shared(data: TrainingData, c: float | None, balanced: bool) -> Predictor:
    if data.kind != "biomarkers" or not data.tuning:
        return fit_probe(data, c, balanced)
    panel = tuned = _Panel(data, c, balanced)
    if data.refit:  # These probes have seen the validation rows, so others must choose.
        tuned = _Panel(replace(data, tuning=data.tuning[:1], refit=False), c, balanced)
    held_out = data.tuning[0][1]
    return panel.shrunk(tuned.best_priors(data.embeddings[held_out], data.labels[held_out].T))


class _Panel:
    """These are the separate probes, and their mean."""

    def __init__(self, data: TrainingData, c: float | None, balanced: bool) -> None:
        self._probes = fit_logistic(data, c, balanced)
        positives, negatives = class_counts(data.labels[fitted_rows(data)].T)
        self._known, self._cases = positives + negatives, np.minimum(positives, negatives)
        # The noise in a probe falls with its cases, so they are its weight.
        weights = (self._cases / max(self._cases.sum(), 1)).astype(np.float32)
        self._mean = weights @ self._probes.coefficients[:, 0]
        # What a probe would say of an average unit, had it learned nothing of its own.
        self._plain_intercepts = prevalence_logits(positives, negatives)
        if balanced:
            self._plain_intercepts[self._cases > 0] = 0

    def best_priors(self, embeddings: Floats, truth: Labels) -> Floats:
        """Returns each biomarker's `PRIOR_CASES`. Those that are known for similar numbers of units
        choose together, by their gain in AUROC, since one alone has too few positives."""
        scaled, is_scorable = self._probes.scaling(embeddings).T, has_both_classes(truth)
        priors, common = np.zeros(len(truth)), self._mean @ scaled
        for group in similarly_known(np.arange(len(truth)), self._known.clip(1)):
            if len(scored := group[is_scorable[group]]) < 2:
                continue
            own, aurocs = self._probes.coefficients[scored, 0] @ scaled, []
            for prior in PRIOR_CASES:
                shares = self._shares(prior)[scored]
                aurocs.append(row_aurocs(truth[scored], _mix(own, common, shares)))
            gains = np.array(aurocs) - aurocs[0]
            # On few biomarkers or units, the largest mean gain is often luck.
            errors = gains.std(axis=1, ddof=1) / np.sqrt(len(scored))
            priors[group] = PRIOR_CASES[np.argmax(gains.mean(axis=1) - errors)]
        return priors

    def shrunk(self, priors: Floats) -> LogisticModel:
        probes, shares = self._probes, self._shares(priors)
        return replace(
            probes,
            coefficients=_mix(probes.coefficients[:, 0], self._mean, shares)[:, None],
            intercepts=_mix(probes.intercepts, self._plain_intercepts, shares),
        )

    def _shares(self, priors: Floats | int) -> Floats:
        """Returns the mean probe's share in each biomarker's, as a column."""
        return np.asarray(priors / np.maximum(priors + self._cases, 1), np.float32)[:, None]


def _mix(own: Floats, common: Floats, shares: Floats) -> Floats:
    return (1 - shares) * own + shares * common
