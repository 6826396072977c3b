"""L2-regularised logistic regression for a batch of problems on the same rows.

Each problem minimises scikit-learn's objective, C * sum(weight * log loss) + |coefficients|^2 / 2,
by Newton's method with conjugate gradients. The problems share every matrix product, but each has
its own step lengths and leaves the batch once it has converged. A target is one problem, and so
is a biomarker, and so is each inner fold of either: its held-out labels are simply unknown.

Logits are [problems, logits, rows]. Two classes have one logit, as in scikit-learn, and more have
one each. A weak penalty on many columns leaves rows a millionth short of certainty, which float32
cannot tell from it. So a lone logit is turned to face the wrong class, and several are worked on in
float64.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.plugin.interface import UNKNOWN
from slidebench_plugins.protocols.penalised import Floats, PrincipalAxes

Labels = NDArray[np.integer[Any]]


_MAX_NEWTON_STEPS = 100
_MAX_CG_STEPS = 200
_MAX_HALVINGS = 30
_BLOCK_VALUES = 6_000_000
# Shares of a loss: what float32 blurs in it, and a gain that only a missing class still offers.
_ROUNDING, _NEGLIGIBLE = 1e-5, 1e-12


def row_weights(labels: Labels, classes: int, balanced: bool) -> Floats:
    """Along the last axis: none for an unknown label, and on average one for the others."""
    if not balanced:
        return np.asarray(labels != UNKNOWN, np.float32)
    members = [labels == index for index in range(classes)]
    counts = np.array([np.count_nonzero(rows, axis=-1, keepdims=True) for rows in members])
    shares = counts.sum(axis=0) / np.maximum(counts * np.count_nonzero(counts, axis=0), 1)
    weights = np.zeros(labels.shape, np.float32)
    for rows, share in zip(members, shares.astype(np.float32), strict=True):
        weights += rows * share
    return weights


def encode(labels: Labels, classes: int) -> Floats:
    """From [problems, 1, rows]: the sign that turns a lone logit, or else one-hot rows."""
    if classes == 2:
        return np.where(labels == 1, np.float32(-1), np.float32(1))
    return np.asarray(labels == np.arange(classes)[:, None], np.float32)


def log_probabilities(logits: Floats) -> Floats:
    """[problems, classes, rows]"""
    logits = logits.astype(float)
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def log_loss(logits: Floats, truth: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Returns each problem's loss, and the classes' probabilities or, for two, the wrong one's."""
    if logits.shape[1] > 1:
        logs = log_probabilities(logits)
        return -dot(weights * truth, logs), np.exp(logs)
    # Several times as fast as logaddexp, which has no vector instructions.
    wrong, losses = logits * truth, np.abs(logits)
    np.log1p(np.exp(np.negative(losses, out=losses), out=losses), out=losses)
    losses += np.maximum(wrong, 0)
    wrong -= losses
    return dot(weights, losses), np.exp(wrong, out=wrong)


def derivatives(probabilities: Floats, truth: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Returns the first and second derivatives by each logit."""
    weighted, curvatures = weights * probabilities, 1 - probabilities
    curvatures *= weighted
    if probabilities.shape[1] > 1:
        return weighted - weights * truth, curvatures
    weighted *= truth
    return weighted, curvatures


def curve(moved: Floats, scale: Floats, softmax: Floats | None = None) -> Floats:
    """The Hessian times a change in the logits. `scale` is a lone logit's second derivative, or
    else the weighted `softmax`."""
    if softmax is not None:
        moved = moved - (softmax * moved).sum(axis=1, keepdims=True)
    return moved * scale


def dot(first: Floats, second: Floats) -> Floats:
    """Returns a dot product for each problem, shaped to scale its arrays."""
    flat = len(first), 1, 1, -1
    return np.asarray(np.vecdot(first.reshape(flat), second.reshape(flat)), np.float32)


@dataclass(frozen=True)
class Solver:
    """A `tolerance` is how far a problem's last step may still move any row's logit."""

    axes: PrincipalAxes
    labels: Labels
    """[problems, rows]"""
    classes: int
    balanced: bool

    def origin(self) -> Floats:
        logits = 1 if self.classes == 2 else self.classes
        return np.zeros((len(self.labels), logits, len(self.axes.variances)), np.float32)

    def fit(self, start: Floats, strength: float, tolerance: float) -> Floats:
        solution, penalty = start.copy(), np.full(start.shape[2], 1 / strength, np.float32)
        penalty[-1] = 0
        size = max(1, _BLOCK_VALUES // (self.labels.shape[1] * start.shape[1]))
        for block in (slice(first, first + size) for first in range(0, len(start), size)):
            labels = self.labels[block, None]
            truth = encode(labels, self.classes)
            weights = row_weights(labels, self.classes, self.balanced)
            _newton(self.axes, truth, weights, penalty, solution[block], tolerance)
        return solution

    def path(self, strengths: Iterable[float], tolerance: float) -> Iterator[Floats]:
        """For strengths in equal ratios: each fit starts where the two before it point."""
        start, last = self.origin(), None
        for strength in strengths:
            yield (solution := self.fit(start, strength, tolerance))
            start, last = solution if last is None else 2 * solution - last, solution


def _keep(kept: NDArray[np.bool_], *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    return arrays if kept.all() else tuple(array[kept.ravel()] for array in arrays)


def _newton(
    axes: PrincipalAxes,
    truth: Floats,
    weights: Floats,
    penalty: Floats,
    solution: Floats,
    tolerance: float,
) -> None:
    """Improves `solution` in place."""

    def evaluate(point: Floats, *rows: Floats) -> tuple[Floats, Floats]:
        loss, probabilities = log_loss(*rows)
        return loss + dot(penalty * point, point) / 2, probabilities

    active = np.arange(len(solution))
    logits = axes.to_rows(solution) if solution.any() else np.zeros_like(truth)
    loss, probabilities = evaluate(solution, logits, truth, weights)
    for _ in range(_MAX_NEWTON_STEPS):
        errors, curvatures = derivatives(probabilities, truth, weights)
        gradient = axes.to_axes_exactly(errors) + penalty * solution[active]
        terms = (
            [curvatures]
            if probabilities.shape[1] == 1
            else [weights * probabilities, probabilities]
        )
        totals = curvatures.sum(axis=2, keepdims=True, dtype=np.float32) + 1e-20
        step, moved = _newton_step(
            axes, terms, totals * axes.variances + penalty, penalty, gradient
        )
        decrease, reach = -dot(gradient, step), np.abs(moved).max(axis=(1, 2), keepdims=True)
        helps = decrease > _NEGLIGIBLE * loss
        solution[active] += step * (helps | (reach <= tolerance))
        if not (unfinished := helps & (reach > tolerance)).any():
            return
        active, truth, weights, logits, loss, step, moved, decrease = _keep(
            unfinished, active, truth, weights, logits, loss, step, moved, decrease
        )
        logits += moved
        enough = loss * (1 + _ROUNDING) - 1e-4 * decrease
        loss, probabilities = evaluate(solution[active], logits, truth, weights)
        for halvings in range(1, _MAX_HALVINGS):
            if not len(over := np.flatnonzero(loss > enough)):
                break
            length = 0.5**halvings
            solution[active[over]] -= length * step[over]
            logits[over] -= length * moved[over]
            enough[over] += 1e-4 * length * decrease[over]
            loss[over], probabilities[over] = evaluate(
                solution[active[over]], logits[over], truth[over], weights[over]
            )


def _newton_step(
    axes: PrincipalAxes, terms: list[Floats], diagonal: Floats, penalty: Floats, gradient: Floats
) -> tuple[Floats, Floats]:
    """Returns the step and what it adds to the logits, by conjugate gradients. `diagonal` is the
    Hessian if all rows curved alike. A problem stops once its residual has shrunk tenfold."""

    def centred(points: Floats) -> Floats:
        """A shift that all classes share changes no probability."""
        return points - points.mean(axis=1, keepdims=True) if points.shape[1] > 1 else points

    step, moved = np.zeros_like(gradient), np.zeros(terms[0].shape, np.float32)
    active: Any = slice(None)
    residual = -gradient
    if gradient.shape[1] > 1:
        # The classes' gradients cancel but for rounding, which a class that no row doubts
        # would magnify.
        residual += gradient.sum(axis=1, keepdims=True) * diagonal / diagonal.sum(1, keepdims=True)
    direction = centred(residual / diagonal)
    size = dot(residual, direction)
    goal = 0.01 * size
    for _ in range(_MAX_CG_STEPS):
        if not (unfinished := size > goal).all():
            active = np.arange(len(step))[active]
            active, residual, direction, diagonal, size, goal, *terms = _keep(
                unfinished, active, residual, direction, diagonal, size, goal, *terms
            )
            if not len(active):
                break
        change = axes.to_rows(direction)
        product = axes.to_axes(curve(change, *terms)) + penalty * direction
        curvature = dot(direction, product)
        length = size / np.where(curvature > 0, curvature, np.inf)
        change *= length
        moved[active] += change
        step[active] += length * direction
        residual -= length * product
        scaled = centred(residual / diagonal)
        previous, size = size, dot(residual, scaled) * (curvature > 0)
        direction = scaled + size / previous * direction
    return step, moved
