"""How well scores tell positives from negatives, with 95% confidence intervals that assume no distribution."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from byheart.stats import weighted_rate

Scores = NDArray[np.float64]
Interval = tuple[float, float, float]  # a value, and the ends of its confidence interval


def auc(positives: Scores, negatives: Scores) -> Interval:
    """The share of pairs in which the positive has the higher score. A tie counts half.

    As in DeLong's method, each set adds its own variance. Each also gets the pseudo-count of `GroupedRate`, so that
    a perfect separation of few items gives no certainty.
    """
    value, *by_positives = _mean_share(_shares_below(positives, negatives), len(negatives))
    _, *by_negatives = _mean_share(1 - _shares_below(negatives, positives), len(positives))
    return combined(value, by_positives, by_negatives)


def true_positive_rate(positives: Scores, negatives: Scores, false_positive_rate: float) -> Interval:
    """At the lowest threshold that keeps within that rate of false positives, without interpolation.

    The threshold is itself an estimate. With too few negatives to bound it, the interval starts at 0.
    """
    thresholds = np.concatenate([[np.inf], np.sort(negatives)[::-1], [-np.inf]])  # the nth highest is at n
    hits = positives > thresholds[allowed_false_positives(len(negatives), false_positive_rate) + 1]
    value, *by_positives = _mean_share(hits.astype(float), 1)
    chances = bdtr(np.arange(len(negatives) + 1), len(negatives), false_positive_rate)
    fewest, most = chances.searchsorted([0.025, 0.975])  # negatives above the true threshold
    return combined(value, by_positives, [float(np.mean(positives > thresholds[at])) for at in (fewest, most + 1)])


def allowed_false_positives(negatives: int, rate: float) -> int:
    return int(round(negatives * rate, 6))


def combined(share: float, first: list[float], second: list[float]) -> Interval:
    """The confidence interval of a share with two independent sources of error, from the ends that each gives."""
    below, above = np.hypot(np.subtract(first, share), np.subtract(second, share)).tolist()
    return share, max(share - below, 0.0), min(share + above, 1.0)


def _shares_below(scores: Scores, others: Scores) -> Scores:
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))


def _mean_share(shares: Scores, outcomes: int) -> list[float]:
    """Each is a share of that many `outcomes`, which vary together."""
    estimate = weighted_rate(shares, np.arange(len(shares)), np.full(len(shares), float(outcomes)))  # type: ignore[arg-type]
    return np.array(estimate, float).tolist()
