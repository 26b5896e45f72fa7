"""Logistic regressions, one for each group of a partition. A fitted set is plain data, and is saved as JSON."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from byheart.lm.explain.features import FREQUENCIES, Array

_LEAST_LOSS = 1e-3


class Cut(NamedTuple):
    feature: str
    least: float


def group_of(cuts: list[Cut], values: dict[str, Array]) -> Array:
    """The first cut that each row reaches, or the number of cuts if it reaches none."""
    groups = np.full(len(values["duplicates"]), len(cuts))
    for number, cut in reversed(list(enumerate(cuts))):
        groups[values[cut.feature] >= cut.least] = number
    return groups


def design_matrix(values: dict[str, Array], features: list[str], total_tokens: float) -> Array:
    """As (rows, features). Counts and perplexities span many orders of magnitude, so they go in as logarithms."""

    def column(name: str) -> Array:
        if name in FREQUENCIES:  # as a share, which carries over to a corpus of another size
            return np.log((values[name] + 1) / total_tokens)
        if name.endswith("perplexity"):  # memorized text is crowded just above 1, which one logarithm leaves so
            return np.log(np.log(values[name]) + _LEAST_LOSS)
        if name.endswith("matches"):
            return np.log(values[name] + 1)
        return np.log(values[name]) if name == "duplicates" else values[name]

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
        inputs = (design_matrix(values, self.features, total_tokens) - self.means) / self.scales
        own = np.array(self.coefficients)[group_of(self.cuts, values)]
        return expit((inputs * own[:, :-1]).sum(1) + own[:, -1])
