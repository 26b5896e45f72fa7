"""Rates and their intervals, for outcomes that come in correlated groups."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv


class Rate(TypedDict):
    tested: int
    hits: int
    rate: float | None
    low: float | None
    high: float | None


class GroupedRate:
    """A rate of hits, added up in constant memory from outcomes that arrive sorted by group.

    The 95% interval is Clopper-Pearson's, generalised to groups. Each end is a quantile of a Beta
    distribution with the rate's mean and between-group variance, after adding one imagined group of the
    size that a typical outcome sits in: all hits for the upper end, none for the lower. That group stands
    for what a finite number of groups can miss, so zero hits still get a bound that rests on the number of
    groups. With groups of one, the result is exactly Clopper-Pearson's.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(5)  # over closed groups: size, hits, size^2, size * hits, hits^2
        self._open = (-1, 0, 0)  # the last group seen, its size and its hits

    def add(self, groups: NDArray[np.int64], hits: NDArray[np.bool_]) -> None:
        if not len(groups):
            return
        firsts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
        sizes, totals = np.diff(firsts, append=len(groups)), np.add.reduceat(hits.astype(np.int64), firsts)
        group, size, total = self._open
        if group == groups[0]:
            sizes[0] += size
            totals[0] += total
        else:
            self._sums += _moments(size, total)
        self._sums += _moments(sizes[:-1], totals[:-1])
        self._open = int(groups[-1]), int(sizes[-1]), int(totals[-1])

    def result(self) -> Rate:
        sums = self._sums + _moments(*self._open[1:])
        tested, hits = round(sums[0]), round(sums[1])
        if not tested:
            return Rate(tested=0, hits=0, rate=None, low=None, high=None)
        typical = sums[2] / tested
        low = _beta_quantile(sums + _moments(typical, 0), 0.025) if hits else 0.0
        high = _beta_quantile(sums + _moments(typical, typical), 0.975) if hits < tested else 1.0
        return Rate(tested=tested, hits=hits, rate=hits / tested, low=low, high=high)


def _moments(sizes: NDArray[np.int64] | float, hits: NDArray[np.int64] | float) -> NDArray[np.float64]:
    m, y = np.asarray(sizes, float), np.asarray(hits, float)
    return np.array([each.sum() for each in (m, y, m * m, m * y, y * y)])


def _beta_quantile(sums: NDArray[np.float64], quantile: float) -> float:
    size, hits, size_size, size_hits, hits_hits = sums
    rate = hits / size
    variance = (hits_hits - 2 * rate * size_hits + rate * rate * size_size) / size**2
    # Groups that happen to look alike never count for more than independent outcomes would.
    effective = rate * (1 - rate) / max(variance, rate * (1 - rate) / size)
    return float(betaincinv(rate * effective, (1 - rate) * effective, quantile))
