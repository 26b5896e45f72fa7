"""Logistic regressions, one for each group of a partition. A fitted set is plain data, and is saved as JSON."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from byheart.lm.explain.features import FREQUENCIES, Array

_LEAST_LOSS = 1e-3
_NEWTON_STEPS = 100
_CONVERGED = 1e-7  # of the loss; the step that is still taken then leaves far less


class Cut(NamedTuple):
    feature: str
    least: float


def group_of(cuts: list[Cut], values: dict[str, Array]) -> Array:
    """The first cut that each row reaches, or the number of cuts if it reaches none."""
    groups = np.full(len(values["duplicates"]), len(cuts))
    for number, cut in reversed(list(enumerate(cuts))):
        groups[values[cut.feature] >= cut.least] = number
    return groups


def unskewed(values: dict[str, Array], features: list[str], total_tokens: float) -> Array:
    """As (rows, features). Counts and perplexities span many orders of size, so they go in as logarithms."""

    def column(name: str) -> Array:
        if name in FREQUENCIES:  # as a share, which carries over to a corpus of another size
            return np.log((values[name] + 1) / total_tokens)
        if name.endswith("perplexity"):  # memorized text is crowded just above 1, which one logarithm leaves so
            return np.log(np.log(values[name]) + _LEAST_LOSS)
        return (
            values[name] if name in ("templated", "huffman_bits") else np.log(values[name] + name.endswith("matches"))
        )

    return np.column_stack([column(name) for name in features])


@dataclass(frozen=True)
class Predictor:
    features: list[str]
    means: list[float]
    scales: list[float]
    cuts: list[Cut]
    coefficients: list[list[float]]  # for each group: one for each standardized feature, then the intercept
    threshold: float  # the risk from which a window is flagged

    def risks(self, values: dict[str, Array], total_tokens: float) -> Array:
        inputs = (unskewed(values, self.features, total_tokens) - self.means) / self.scales
        own = np.array(self.coefficients)[group_of(self.cuts, values)]
        return expit((inputs * own[:, :-1]).sum(1) + own[:, -1])


def fit_balanced(inputs: Array, labels: Array, start: Array | None = None) -> Array:
    """scikit-learn's LogisticRegression(C=1, class_weight="balanced"), by Newton's method from any `start`.

    The last column of `inputs` is all ones, and its coefficient, the intercept, is not penalized.
    """
    signs, weights = np.where(labels, 1.0, -1.0), len(labels) / 2 / np.where(labels, labels.sum(), (~labels).sum())
    penalty = np.append(np.ones(inputs.shape[1] - 1), 0)

    def judged(coefficients: Array) -> tuple[float, Array]:
        """The loss, and the chance given to each wrong label."""
        margins = signs * (inputs @ coefficients)
        small = np.exp(-abs(margins))
        loss = weights @ (np.log1p(small) - np.minimum(margins, 0)) + penalty @ coefficients**2 / 2
        return loss, np.where(margins > 0, small, 1) / (1 + small)

    coefficients = np.zeros(inputs.shape[1]) if start is None else start
    loss, wrong = judged(coefficients)
    for _ in range(_NEWTON_STEPS):
        gradient = penalty * coefficients - (weights * signs * wrong) @ inputs
        curvature = (inputs.T * (weights * wrong * (1 - wrong))) @ inputs + np.diag(penalty + 1e-9)
        step = np.linalg.solve(curvature, gradient)
        if gradient @ step < _CONVERGED * loss:
            return coefficients - step
        while (tried := judged(coefficients - step))[0] > loss:
            step /= 2
        coefficients, (loss, wrong) = coefficients - step, tried
    return coefficients
