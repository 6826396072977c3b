"""The standard error of a statistic of pooled out-of-fold scores.

In cross-validation, patient A's outcome shapes B's score and B's outcome shapes A's, so a chance
likeness between them counts twice. The usual standard errors count it once.
"""

from math import hypot, pi, sqrt

MEDIAN_SPLIT_SHARE = 2 / pi
"""The share of a normal score's variance that a split at the median keeps."""


def widened_error(effect: float, error: float, overlap: float, share: float = 1) -> float:
    """Returns the standard error of `effect`, given the `error` that independent scores would have.

    `overlap` is the correlation between what the models were trained on and the outcome that is
    analysed: 1 for the target itself, and 0 where no tested patient trained a model. `share` is
    how much of the score's variance the statistic uses. An `effect` of 0 is chance.
    """
    # Where there is nothing to learn, a fold's chance trend is the reverse of its training folds'.
    # An effect that goes against the training can be all of that making, so it counts as error.
    contrary = effect * overlap**2 if effect * overlap < 0 else 0
    return hypot(error * sqrt(1 + share * overlap**2), contrary)
