"""Samples, and 95% confidence intervals for rates, means and differences."""

import warnings
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

Estimate = tuple[float | None, float | None, float | None]  # a value, and the ends of its confidence interval


class Rate(TypedDict):
    tested: int
    hits: int
    rate: float | None
    low: float | None
    high: float | None


class GroupedRate:
    """A rate of hits, added up in constant memory from outcomes that arrive group by group.

    The confidence interval is Clopper-Pearson's, generalised to clustered data. Each end is a quantile of a Beta
    distribution with the rate's mean and between-group variance, after adding a pseudo-count of one group of the
    size-weighted mean size: all hits for the upper end, none for the lower. Zero hits thus still get a bound that
    rests on the number of groups. With groups of one, the result is exactly Clopper-Pearson's.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(5)  # over closed groups: size, hits, size^2, size * hits, hits^2
        self._open = (-1, 0.0, 0.0)  # the last group seen, its size and its hits
        self._tested = self._hits = 0

    def add(self, groups: NDArray[np.int64], hits: NDArray[Any], weights: NDArray[Any] | None = None) -> None:
        """Sampling `weights` change the rate and its confidence interval, and not the counts."""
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
    """The rate of `GroupedRate` with sampling weights, for outcomes in any order."""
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
    # The effective sample size is capped at that of independent outcomes.
    effective = rate * (1 - rate) / max(variance, rate * (1 - rate) / size)
    return float(betaincinv(rate * effective, (1 - rate) * effective, quantile))


def mean_interval(values: NDArray[Any]) -> Estimate:
    """The mean of the values that are not NaN, with Student's confidence interval."""
    from scipy.stats import ttest_1samp  # a second to import, which an audit need not pay

    values = values[~np.isnan(values)]
    if len(values) < 2:
        return float(values[0]) if len(values) else None, None, None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns of constant values
        low, high = ttest_1samp(values, 0).confidence_interval()
    return float(values.mean()), float(low), float(high)


def paired_interval(first: NDArray[Any], second: NDArray[Any], groups: NDArray[Any] | None = None) -> Estimate:
    """The difference between two rates on the same items, which may come in `groups` that vary together.

    The variance includes a pseudo-count of one win a side, so that a few items that all agree give no certainty.
    """
    differences = first.astype(float) - second
    return _clipped(*grouped_interval(differences, np.arange(len(first)) if groups is None else groups, (1, -1)))


def _clipped(difference: float | None, low: float | None, high: float | None) -> Estimate:
    return difference, low and max(low, -1.0), high and min(high, 1.0)


def grouped_interval(values: NDArray[Any], groups: NDArray[Any], pseudo_values: tuple[float, ...] = ()) -> Estimate:
    """The mean, with a cluster-robust confidence interval. `pseudo_values` enter only the variance."""
    numbers, mean = np.unique(groups, return_inverse=True)[1], float(np.mean(values))
    if not numbers.any() and (len(values) > 1 or not pseudo_values):
        return mean, None, None
    totals, sizes = np.bincount(numbers, values), np.bincount(numbers)
    return _ratio_interval(mean, _moments(sizes, totals), len(sizes), pseudo_values)


def _ratio_interval(
    mean: float, sums: NDArray[np.float64], groups: int, pseudo_values: tuple[float, ...], pseudo_size: float = 1
) -> Estimate:
    sizes = np.full(len(pseudo_values), pseudo_size)
    size, total, size_size, size_total, total_total = sums + _moments(sizes, sizes * pseudo_values)
    groups, ratio = groups + len(pseudo_values), total / size
    spread = max(total_total - 2 * ratio * size_total + ratio**2 * size_size, 0) * groups / (groups - 1)
    half_width = float(stdtrit(groups - 1, 0.975) * (spread / size**2) ** 0.5)
    return mean, mean - half_width, mean + half_width


class PairedRates(GroupedRate):
    """The difference between two rates on the same items, from outcomes that arrive sorted by group.

    Each side gets a pseudo-count of one group of wins, of the size that `GroupedRate` uses.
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
        return _clipped(*_ratio_interval(float(sums[1] / sums[0]), sums, self._groups, (1, -1), sums[2] / sums[0]))


def rate_difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> Estimate:
    """The difference between the rates of two independent samples, with Newcombe's confidence interval."""
    if not (first["tested"] and second["tested"]):
        return None, None, None
    value = first["rate"] - second["rate"]
    below = np.hypot(first["rate"] - first["low"], second["high"] - second["rate"])
    above = np.hypot(first["high"] - first["rate"], second["rate"] - second["low"])
    return value, float(value - below), float(value + above)


def difference_interval(first: NDArray[Any], second: NDArray[Any]) -> Estimate:
    """The difference between the means of two independent samples, without NaNs, with Welch's confidence interval."""
    from scipy.stats import ttest_ind

    first, second = first[~np.isnan(first)], second[~np.isnan(second)]
    if min(len(first), len(second)) < 2:
        return None, None, None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = ttest_ind(first, second, equal_var=False).confidence_interval()
    return float(first.mean() - second.mean()), float(low), float(high)


def rank_correlation(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    """Spearman's, over the pairs without NaN. None where either side is constant."""
    from scipy.stats import spearmanr

    known = ~(np.isnan(first) | np.isnan(second))
    if known.sum() < 3 or not (np.ptp(first[known]) and np.ptp(second[known])):
        return None
    return float(spearmanr(first[known], second[known]).statistic)


def tokens_within(starts: NDArray[Any], ends: NDArray[Any], lows: NDArray[Any], highs: NDArray[Any]) -> NDArray[Any]:
    """How many tokens of each span lie in any of the spans from `lows` to `highs`."""
    order = np.argsort(lows)
    highs = np.maximum.accumulate(np.concatenate([[0], highs[order]]))
    lows = np.concatenate([[0], np.maximum(lows[order], highs[:-1])])
    totals = np.cumsum(highs - lows)

    def before(positions: NDArray[Any]) -> NDArray[Any]:
        last = lows.searchsorted(positions, "right") - 1
        return totals[last] - np.maximum(highs[last] - positions, 0)

    return before(ends) - before(starts)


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
