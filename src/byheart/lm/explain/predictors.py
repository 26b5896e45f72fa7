"""The paper's three predictors of memorization, and one that sees only the data.

Documents are split into training, validation (for thresholds and the partition) and test sets.
"""

import copy
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from byheart import progress
from byheart.lm.explain.analyses import has_enough
from byheart.lm.explain.feature_table import DATA_FEATURES, Columns, resampled_weights, schema_of
from byheart.lm.explain.features import Array
from byheart.lm.explain.metrics import METRICS, Ranking
from byheart.lm.explain.regression import Cut, Predictor, design_matrix, group_of
from byheart.lm.taxonomy import CATEGORIES

_ESTIMATES = [name + end for name in (*METRICS, "f1_gain") for end in ("", "_low", "_high")]
SCHEMAS = {
    "predictors": schema_of(
        string=["predictor", "category"], int64=["windows", "extracted"], float64=["base_rate", *_ESTIMATES]
    ),
    "coefficients": schema_of(string=["predictor", "group", "feature"], float64=["coefficient"]),
    "calibration": schema_of(string=["predictor"], float64=["weight", "risk", "rate"]),
}

_CUT_FEATURES = [
    *(f"token_frequency_{name}" for name in ("min", "median", "mean", "max")),
    *("semantic_matches", "textual_matches", "duplicates", "huffman_bits", "continuation_perplexity"),
]
_SPLIT_CYCLE = [0, 2, 1, 0, 0]  # of five documents, three are for training, one for validation and one for testing
_RESAMPLES = 400
_PSEUDO_RISKS, _PSEUDO_LABELS = [1.0, 0.0, 1.0], [False, True, True]  # a false positive, a miss and a hit


class Study(NamedTuple):
    predictors: dict[str, Predictor]
    summary: dict[str, Any]
    tables: dict[str, pa.Table]


def split_documents(documents: Array, extracted: Array, seed: int) -> Array:
    """0, 1 or 2 for each row. Documents are stratified by their number of extracted windows, so each set gets some."""
    numbers = np.unique(documents, return_inverse=True)[1]
    hits = np.bincount(numbers, extracted)
    order = np.lexsort((np.random.default_rng(seed).random(len(hits)), -hits))
    return np.resize(_SPLIT_CYCLE, len(hits))[np.argsort(order)][numbers]


class Fitter:
    """Fits a regression to each group of training rows. Fits are cached, since many partitions share a group."""

    def __init__(self, train: Columns, validation: Columns, features: list[str], total_tokens: float) -> None:
        self.train, self._validation, self._features = train, validation, features
        raw = [design_matrix(each.values, features, total_tokens) for each in (train, validation)]
        self._means, spread = raw[0].mean(0), raw[0].std(0)
        self._scales = np.where((spread > 1e-9) & (np.array(features) != "templated"), spread, 1)
        self._inputs, self._validation_inputs = ((each - self._means) / self._scales for each in raw)
        model = LogisticRegression(solver="newton-cholesky", warm_start=True)
        self._pooled = self._fit_balanced(model, np.ones_like(train.extracted))
        self._fitted: dict[bytes, Array] = {}

    def groups(self, cuts: list[Cut]) -> list[Array]:
        groups = group_of(cuts, self.train.values)
        return [groups == number for number in range(len(cuts) + 1)]

    def fit(self, cuts: list[Cut]) -> tuple[tuple[float, float], Predictor]:
        """Validation F1 and PR AUC, and the predictor. A group with too few of a class uses the fit on all rows."""
        coefficients = np.array([self._fit(rows) for rows in self.groups(cuts)])
        by_group = self._validation_inputs @ coefficients[:, :-1].T + coefficients[:, -1]
        odds = by_group[np.arange(len(by_group)), group_of(cuts, self._validation.values)]
        f1, pr_auc, threshold = Ranking(expit(odds), self._validation.extracted).best(self._validation.weights)
        scaling = self._means.tolist(), self._scales.tolist()
        return (f1, pr_auc), Predictor(self._features, *scaling, cuts, coefficients.tolist(), threshold)

    def _fit_balanced(self, model: LogisticRegression, rows: Array) -> LogisticRegression:
        """As with class_weight="balanced" and boolean labels, which are slow to encode for a thousand fits."""
        labels = self.train.extracted[rows].astype(np.intp)
        return model.fit(self._inputs.compress(rows, 0), labels, len(labels) / 2 / np.bincount(labels)[labels])

    def _fit(self, rows: Array) -> Array:
        rows = rows if has_enough(self.train.extracted[rows]) else np.ones_like(rows)
        key = np.packbits(rows).tobytes()
        if key not in self._fitted:
            labels, weights = self.train.extracted[rows], self.train.weights[rows]
            model = self._fit_balanced(copy.deepcopy(self._pooled), rows)
            prior_log_odds = np.log(weights[labels].sum() / weights[~labels].sum())  # which balancing took out
            self._fitted[key] = np.append(model.coef_, model.intercept_ + prior_log_odds)
        return self._fitted[key]


def search_partition(fitter: Fitter, taxonomy: list[Cut]) -> Predictor | None:
    """The best pair of cuts on different features: at the extracted windows' quartiles, or the taxonomy's own."""
    train, cuts = fitter.train, list(taxonomy)
    for name in (each for each in _CUT_FEATURES if each in train.values):
        cuts += [Cut(name, float(each)) for each in np.percentile(train.values[name][train.extracted], [25, 50, 75])]
    ordered_pairs = itertools.permutations(dict.fromkeys(cuts), 2)
    pairs = [[first, second] for first, second in ordered_pairs if first.feature != second.feature]
    found = []
    with progress.step("Searching partitions", len(pairs)) as advance:
        for pair in pairs:
            if all(has_enough(train.extracted[rows]) for rows in fitter.groups(pair)):
                found.append(fitter.fit(pair))
            advance(1)
    return max(found, key=lambda each: each[0])[1] if found else None


def study(columns: Columns, total_tokens: float, recitation_duplicates: int, seed: int) -> Study:
    parts = split_documents(columns.documents, columns.extracted, seed)
    train, validation, test = (columns.take(parts == number) for number in range(3))
    sets = {"train": train, "validation": validation, "test": test}
    sizes = {name: each.counts() | {"documents": len(set(each.documents))} for name, each in sets.items()}
    summary: dict[str, Any] = {"split": sizes, "fitted": {}}
    have_both_classes = all(0 < each.extracted.sum() < len(each.extracted) for each in (validation, test))
    if not (has_enough(train.extracted) and have_both_classes):
        return Study({}, summary, {name: schema.empty_table() for name, schema in SCHEMAS.items()})
    taxonomy = [Cut("duplicates", recitation_duplicates), Cut("templated", 1)]
    fitter = Fitter(train, validation, list(columns.values), total_tokens)
    found = {
        "baseline": fitter.fit([])[1],
        "taxonomic": fitter.fit(taxonomy)[1],
        "partitioned": search_partition(fitter, taxonomy),
        "data_only": Fitter(train, validation, DATA_FEATURES, total_tokens).fit(taxonomy)[1],
    }
    predictors = {name: each for name, each in found.items() if each}
    categories = zip(CATEGORIES, fitter.groups(taxonomy), strict=True)
    summary["too_few"] = [name for name, rows in categories if not has_enough(train.extracted[rows])]
    summary["fitted"] = {name: {"cuts": each.cuts, "threshold": each.threshold} for name, each in predictors.items()}
    risks = {name: each.risks(test.values, total_tokens) for name, each in predictors.items()}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in SCHEMAS}
    for category, in_category in test.by_category().items():
        rows["predictors"] += _test_metrics(predictors, risks, test, category, in_category, seed)
    for name, predictor in predictors.items():
        rows["coefficients"] += _coefficients(name, predictor, summary["too_few"])
        for weight, risk, rate in zip(*Ranking(risks[name], test.extracted).calibration(test.weights), strict=True):
            if weight:
                rows["calibration"].append({"predictor": name, "weight": weight, "risk": risk, "rate": rate})
    return Study(predictors, summary, {name: pa.Table.from_pylist(rows[name], SCHEMAS[name]) for name in SCHEMAS})


def _test_metrics(
    predictors: dict[str, Predictor], risks: dict[str, Array], test: Columns, category: str, rows: Array, seed: int
) -> list[dict[str, Any]]:
    """Each predictor's metrics on some test rows and its gain in F1 on the baseline, bootstrapped over documents."""
    some, random = test.take(rows), np.random.default_rng(seed)
    results: list[dict[str, Any]] = [{"predictor": name, "category": category, **some.counts()} for name in predictors]
    if not has_enough(some.extracted):
        return results
    labels, documents = np.append(some.extracted, _PSEUDO_LABELS), np.unique(some.documents, return_inverse=True)[1]
    rankings = {name: Ranking(np.append(risks[name][rows], _PSEUDO_RISKS), labels) for name in predictors}

    def measure(weights: Array, pseudo_counts: Array) -> Array:
        weights = np.append(weights, pseudo_counts)
        found = np.array([rankings[name].metrics(weights, each.threshold) for name, each in predictors.items()])
        f1 = found[:, METRICS.index("f1")]
        return np.column_stack([found, f1 - f1[0]])

    def resample(pseudo_counts: Array) -> Array:
        return measure(some.weights * resampled_weights(documents, random), pseudo_counts * random.exponential(size=3))

    # A bootstrap shows only mistakes that occurred. As in Clopper-Pearson's interval, each end gets pseudo-counts.
    pessimistic, optimistic = np.array([[some.weights[~some.extracted].mean(), 1, 0], [0, 0, 1]])
    draws = [[resample(pseudo_counts) for _ in range(_RESAMPLES)] for pseudo_counts in (pessimistic, optimistic)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a precision can be undefined throughout
        ends: Array = np.nanquantile(draws, [0.025, 0.975], axis=1)
    found = measure(some.weights, np.zeros(3))
    bounds = np.array([np.minimum(np.fmin(*ends[0]), found), np.maximum(np.fmax(*ends[1]), found)])
    bounds[:, bounds[0] == bounds[1]] = np.nan  # as for two predictors that flag the same windows
    if len(set(documents[some.extracted])) < 2:
        bounds[:] = np.nan
    estimates = np.stack([found, *bounds], 2).reshape(len(results), -1)
    for result, values in zip(results, estimates, strict=True):
        result["base_rate"] = np.average(some.extracted, weights=some.weights)
        result |= {name: value for name, value in zip(_ESTIMATES, values, strict=True) if not np.isnan(value)}
    return results


def _coefficients(name: str, predictor: Predictor, too_few: list[str]) -> list[dict[str, Any]]:
    groups = {"baseline": ["all"], "partitioned": ["first", "second", "rest"]}.get(name, list(CATEGORIES))
    return [
        {"predictor": name, "group": group, "feature": feature, "coefficient": value}
        for group, values in zip(groups, predictor.coefficients, strict=True)
        for feature, value in zip([*predictor.features, "intercept"], values, strict=True)
        if group not in too_few
    ]
