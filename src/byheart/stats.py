"""Samples, and 95% intervals for rates, means and differences."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

Estimate = tuple[float | None, float | None, float | None]  # a value, and the ends of its interval


class Rate(TypedDict):
    tested: int
    hits: int
    rate: float | None
    low: float | None
    high: float | None


class GroupedRate:
    """A rate of hits, added up in constant memory from outcomes that arrive group by group.

    The 95% interval is Clopper-Pearson's, generalised to groups. Each end is a quantile of a Beta
    distribution with the rate's mean and between-group variance, after adding one imagined group of the
    size that a typical outcome sits in: all hits for the upper end, none for the lower. That group stands
    for what a finite number of groups can miss, so zero hits still get a bound that rests on the number of
    groups. With groups of one, the result is exactly Clopper-Pearson's.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(5)  # over closed groups: size, hits, size^2, size * hits, hits^2
        self._open = (-1, 0.0, 0.0)  # the last group seen, its size and its hits
        self._tested = self._hits = 0

    def add(self, groups: NDArray[np.int64], hits: NDArray[Any], weights: NDArray[Any] | None = None) -> None:
        """An outcome may stand for `weights` of them. That changes the rate and its interval, and not the counts."""
        if not len(groups):
            return
        firsts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
        self._tested, self._hits = self._tested + len(hits), self._hits + int(hits.sum())
        weights = np.ones(len(hits)) if weights is None else weights
        sizes, totals = np.add.reduceat(weights, firsts), np.add.reduceat(weights * hits, firsts)
        group, size, total = self._open
        if group == groups[0]:
            sizes[0] += size
            totals[0] += total
        else:
            self._sums += _moments(size, total)
        self._sums += _moments(sizes[:-1], totals[:-1])
        self._open = int(groups[-1]), float(sizes[-1]), float(totals[-1])

    def result(self) -> Rate:
        sums = self._sums + _moments(*self._open[1:])
        rate, low, high = _grouped_rate(sums)
        return Rate(tested=self._tested, hits=self._hits, rate=rate, low=low, high=high)


def weighted_rate(hits: NDArray[np.bool_], groups: NDArray[Any], weights: NDArray[Any]) -> Estimate:
    """`GroupedRate`'s, for outcomes that each stand for `weights` of them."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return _grouped_rate(_moments(np.bincount(numbers, weights), np.bincount(numbers, weights * hits)))


def _grouped_rate(sums: NDArray[np.float64]) -> Estimate:
    size, hits, size_size = sums[:3].tolist()
    if not size:
        return None, None, None
    typical = size_size / size
    low = _beta_quantile(sums + _moments(typical, 0), 0.025) if hits else 0.0
    high = _beta_quantile(sums + _moments(typical, typical), 0.975) if hits < size else 1.0
    return hits / size, low, high


def _moments(sizes: NDArray[Any] | float, hits: NDArray[Any] | float) -> NDArray[np.float64]:
    m, y = np.asarray(sizes, float), np.asarray(hits, float)
    return np.array([each.sum() for each in (m, y, m * m, m * y, y * y)])


def _beta_quantile(sums: NDArray[np.float64], quantile: float) -> float:
    size, hits, size_size, size_hits, hits_hits = sums
    rate = hits / size
    variance = (hits_hits - 2 * rate * size_hits + rate * rate * size_size) / size**2
    # Groups that happen to look alike never count for more than independent outcomes would.
    effective = rate * (1 - rate) / max(variance, rate * (1 - rate) / size)
    return float(betaincinv(rate * effective, (1 - rate) * effective, quantile))


def mean_interval(values: NDArray[Any]) -> Estimate:
    """The mean of the values that are not NaN, with Student's interval."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return float(values[0]) if len(values) else None, None, None
    return _around(values.mean(), values.var(ddof=1) / len(values), len(values) - 1)


def paired_interval(first: NDArray[Any], second: NDArray[Any], groups: NDArray[Any] | None = None) -> Estimate:
    """The difference between two rates on the same items, which may come in `groups` that vary together.

    The spread counts one imagined win for each side, so that a few items that all agree give no certainty.
    """
    differences = first.astype(float) - second
    mean, low, high = grouped_interval(differences, np.arange(len(first)) if groups is None else groups, (1, -1))
    return mean, low and max(low, -1.0), high and min(high, 1.0)


def grouped_interval(values: NDArray[Any], groups: NDArray[Any], imagined: tuple[float, ...] = ()) -> Estimate:
    """The mean of values that vary together within a group. `imagined` values widen the interval only."""
    numbers, mean = np.unique(groups, return_inverse=True)[1], float(np.mean(values))
    if not numbers.any() and (len(values) > 1 or not imagined):
        return mean, None, None
    totals, sizes = np.bincount(numbers, values), np.bincount(numbers)
    return _ratio_interval(mean, _moments(sizes, totals), len(sizes), imagined)


def _ratio_interval(
    mean: float, sums: NDArray[np.float64], groups: int, imagined: tuple[float, ...], imagined_size: float = 1
) -> Estimate:
    sizes = np.full(len(imagined), imagined_size)
    size, total, size_size, size_total, total_total = sums + _moments(sizes, sizes * imagined)
    groups, ratio = groups + len(imagined), total / size
    spread = max(total_total - 2 * ratio * size_total + ratio**2 * size_size, 0) * groups / (groups - 1)
    return _around(mean, spread / size**2, groups - 1)


class PairedRates(GroupedRate):
    """The difference between two rates on the same items, from outcomes that arrive sorted by group.

    Each side gets one imagined group of wins, as large as the one that `GroupedRate` imagines.
    """

    only_first = 0
    _groups = 0

    def add_pairs(
        self,
        groups: NDArray[np.int64],
        first: NDArray[np.bool_],
        second: NDArray[np.bool_],
        weights: NDArray[Any] | None = None,
    ) -> None:
        self._groups += int(np.count_nonzero(np.diff(groups, prepend=self._open[0])))
        self.only_first += int((first & ~second).sum())
        self.add(groups, first.astype(np.int64) - second, weights)

    def difference(self) -> Estimate:
        sums = self._sums + _moments(*self._open[1:])
        if not sums[0] or (self._groups < 2 and self._tested > 1):
            return float(sums[1] / sums[0]) if sums[0] else None, None, None
        mean, low, high = _ratio_interval(float(sums[1] / sums[0]), sums, self._groups, (1, -1), sums[2] / sums[0])
        return mean, low and max(low, -1.0), high and min(high, 1.0)


def rate_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> Estimate:
    """Between the rates of two separate samples. Newcombe's method builds the interval from their own."""
    if not (first["tested"] and second["tested"]):
        return None, None, None
    value = first["rate"] - second["rate"]
    below = np.hypot(first["rate"] - first["low"], second["high"] - second["rate"])
    above = np.hypot(first["high"] - first["rate"], second["rate"] - second["low"])
    return value, float(value - below), float(value + above)


def difference_interval(first: NDArray[Any], second: NDArray[Any]) -> Estimate:
    """The difference between the means of two independent samples, without their NaNs, with Welch's interval."""
    first, second = first[~np.isnan(first)], second[~np.isnan(second)]
    sizes = np.array([len(first), len(second)])
    if sizes.min() < 2:
        return None, None, None
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / sizes
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if (variances**2).any() else 1
    return _around(first.mean() - second.mean(), variances.sum(), freedom)


def _around(value: float, variance: float, freedom: float) -> Estimate:
    reach = stdtrit(freedom, 0.975) * variance**0.5
    return float(value), float(value - reach), float(value + reach)


def rank_correlation(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    """Spearman's, over the pairs without NaN. None where either side is constant."""
    from scipy.stats import spearmanr  # a second to import, which an audit need not pay

    known = ~(np.isnan(first) | np.isnan(second))
    if known.sum() < 3 or not (np.ptp(first[known]) and np.ptp(second[known])):
        return None
    return float(spearmanr(first[known], second[known]).statistic)


def draw(total: int, count: int, seed: int) -> NDArray[np.int64]:
    """`count` distinct numbers below `total`, sorted. A larger count with the same seed contains them.

    NumPy promises a stable stream only for the raw generator, and a resumed run must draw the same windows.
    """
    if count >= total:
        return np.arange(total)
    stream, drawn = np.random.PCG64(seed), np.empty(0, np.int64)
    while len(drawn) < count:
        more = (stream.random_raw(count + 1024) % np.uint64(total)).astype(np.int64)
        drawn = np.concatenate([drawn, more])
        drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
    return np.sort(drawn[:count])
