"""How each feature correlates with being extracted, and how far perplexities diverge at each duplicate count."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import stats
from scipy.special import rel_entr
from sklearn.metrics import roc_auc_score

from byheart.lm.explain.feature_table import Columns, resampled_weights, schema_of
from byheart.lm.explain.features import Array

LEAST_ROWS = 5  # of each class; fewer are reported as too few

_MEASURES = ["pearson", "pearson_p", "spearman", "spearman_p", "xi", "xi_p"]
CORRELATIONS = schema_of(string=["feature", "category", "kind"], int64=["windows", "extracted"], float64=_MEASURES)
DIVERGENCE = schema_of(
    int64=["least", "most", "windows", "extracted"], float64=["divergence", "low", "high", "chance", "auc"]
)

_DUPLICATE_EDGES = [1, 2, 3, 4, 6, 11, 31, 101, 1001]
_BINS = 12
_RESAMPLES = 400


def correlations(columns: Columns, seed: int) -> pa.Table:
    rows = []
    for category, in_category in columns.by_category().items():
        for kind, of_kind in {"all": True, "code": columns.is_code, "prose": ~columns.is_code}.items():
            some = columns.take(in_category & of_kind)
            cell = {"category": category, "kind": kind, **some.counts()}
            for feature, values in some.values.items():
                measured = correlate(values, some.extracted, seed) if has_enough(some.extracted) else {}
                rows.append({"feature": feature, **cell, **measured})
    return pa.Table.from_pylist(rows, CORRELATIONS)


def has_enough(labels: Array) -> bool:
    return bool(min(labels.sum(), (~labels).sum()) >= LEAST_ROWS)


def correlate(values: Array, labels: Array, seed: int) -> dict[str, float]:
    """Pearson's, Spearman's and Chatterjee's coefficients with their p-values. Empty for a constant feature."""
    if not np.ptp(values):
        return {}
    # Xi looks at neighbours in the order of the values, so ties left in the order of the rows would fake a dependence.
    order = np.random.default_rng(seed).permutation(len(values))
    order = order[np.argsort(values[order], kind="stable")]
    scaled, labels = values[order] / abs(values).max(), labels[order].astype(float)
    with warnings.catch_warnings(action="ignore", category=stats.NearConstantInputWarning):
        pearson, spearman = stats.pearsonr(scaled, labels), stats.spearmanr(values[order], labels)
    xi = stats.chatterjeexi(np.arange(len(labels)), labels)
    found = [float(each) for result in (pearson, spearman, xi) for each in (result.statistic, result.pvalue)]
    return dict(zip(_MEASURES, found, strict=True))


def divergences(columns: Columns, recitation_duplicates: int, seed: int) -> pa.Table:
    """For each range of duplicate counts, between the continuation perplexities of extracted and other windows."""
    rows, random = [], np.random.default_rng(seed)
    counts = columns.values["duplicates"]
    for least, above in pairwise([*sorted({*_DUPLICATE_EDGES, recitation_duplicates}), None]):
        some = columns.take((counts >= least) & (counts < (above or np.inf)))
        row = {"least": least, "most": above and above - 1, **some.counts()}
        if has_enough(some.extracted):
            row |= divergence(some.values["continuation_perplexity"], some.extracted, some.documents, random)
        if row["windows"]:
            rows.append(row)
    return pa.Table.from_pylist(rows, DIVERGENCE)


def divergence(values: Array, labels: Array, documents: Array, random: np.random.Generator) -> dict[str, Any]:
    """The Jensen-Shannon divergence in bits, from 0 to 1, on quantile bins of an equal mixture of the two classes.

    Finite samples differ even where their distributions do not. `chance` is the divergence with shuffled labels.
    """
    ordered = np.sort(values)
    cdfs = [np.searchsorted(np.sort(values[side]), ordered, "right") / side.sum() for side in (labels, ~labels)]
    edges = ordered[np.searchsorted(np.mean(cdfs, 0), np.arange(1, _BINS) / _BINS - 1e-9)]
    bins, documents = np.searchsorted(edges, values), np.unique(documents, return_inverse=True)[1]

    def measure(labels: Array, weights: Array | None = None, pseudo_counts: Any = 0) -> float:
        counts = np.bincount(bins + _BINS * labels, weights, 2 * _BINS).reshape(2, _BINS)
        if not counts.sum(1).all():
            return np.nan
        counts = counts + np.eye(_BINS)[counts.argmax(1)[::-1]] * pseudo_counts  # in the other class's fullest bin
        both = counts / counts.sum(1, keepdims=True)
        return float(rel_entr(both, both.mean(0)).sum() / 2 / np.log(2))

    found = measure(labels)
    low = high = None
    if min(len(np.unique(documents[side])) for side in (labels, ~labels)) >= LEAST_ROWS:
        resampled = (resampled_weights(documents, random) for _ in range(_RESAMPLES))
        # Classes that never overlap in a sample still can, so the lower end gets a pseudo-count for each.
        plain, smoothed = np.transpose(
            [(measure(labels, each), measure(labels, each, random.exponential(size=(2, 1)))) for each in resampled]
        )
        ends = np.array([np.nanquantile(np.minimum(plain, smoothed), 0.025), np.nanquantile(plain, 0.975)])
        # Bootstrap bias correction: resampling adds the upward bias of a finite sample a second time.
        ends = (ends - (np.nanmean(plain) - found)).clip(0, 1)
        low, high = ends.tolist() if ends[0] < ends[1] else (None, None)
    shuffled = np.mean([measure(random.permutation(labels)) for _ in range(50)])
    auc = roc_auc_score(~labels, values)
    return {"divergence": found, "low": low, "high": high, "chance": shuffled, "auc": auc}
