"""How well risks tell extracted windows from the rest. Weights bring the rows to the natural base rate."""

import numpy as np

from byheart.lm.explain.features import Array

METRICS = ["precision", "recall", "f1", "pr_auc", "roc_auc", "calibration_error"]

_RISK_EDGES = [0.001, 0.01, 0.03, *np.arange(1, 10) / 10]  # finer where most windows are


class Ranking:
    """Rows in order of falling risk, to be scored under any weights."""

    def __init__(self, risks: Array, labels: Array) -> None:
        self._order = np.argsort(-risks)
        self._risks, self._labels = risks[self._order], labels[self._order]
        self._ends = np.flatnonzero(np.diff(self._risks, append=-1))  # equal risks are flagged together

    def _counts(self, weights: Array) -> tuple[Array, Array]:
        """The weight of the extracted rows and of all rows, down to each distinct risk."""
        weights = weights[self._order]
        return (weights * self._labels).cumsum()[self._ends], weights.cumsum()[self._ends]

    def best(self, weights: Array) -> tuple[float, float, float]:
        """The highest F1, the PR AUC, and a threshold that gives that F1."""
        hits, flagged = self._counts(weights)
        f1, risks = 2 * hits / (flagged + hits[-1]), np.append(self._risks[self._ends], 0)
        at = int(f1.argmax())
        return float(f1[at]), _average_precision(hits, flagged), float(risks[at] + risks[at + 1]) / 2

    def metrics(self, weights: Array, threshold: float) -> Array:
        """`METRICS` in order, with NaN for what these rows leave undefined."""
        hits, flagged = self._counts(weights)
        above = int((self._risks[self._ends] >= threshold).sum())
        hit, flag = (hits[above - 1], flagged[above - 1]) if above else np.zeros(2)
        totals, risks, rates = self.calibration(weights)
        with np.errstate(invalid="ignore", divide="ignore"):
            roc = np.trapezoid(np.append(0, hits) / hits[-1], np.append(0, flagged - hits) / (flagged[-1] - hits[-1]))
            found = [hit / flag, hit / hits[-1], 2 * hit / (flag + hits[-1]), _average_precision(hits, flagged), roc]
            return np.array([*found, np.nansum(totals * abs(risks - rates)) / totals.sum()])

    def calibration(self, weights: Array) -> tuple[Array, Array, Array]:
        """For each range of risks: its weight, its mean risk, and the share that was extracted."""
        bins, weights = np.searchsorted(_RISK_EDGES, self._risks, "right"), weights[self._order]
        totals, risks, hits = (
            np.bincount(bins, weights * each, len(_RISK_EDGES) + 1) for each in (1, self._risks, self._labels)
        )
        with np.errstate(invalid="ignore"):
            return totals, risks / totals, hits / totals


def _average_precision(hits: Array, flagged: Array) -> float:
    return float(np.diff(hits, prepend=0) @ (hits / np.maximum(flagged, 1e-300)) / hits[-1])
