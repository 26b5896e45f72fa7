import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from byheart.lm.explain import analyses, predictors
from byheart.lm.explain.feature_table import DATA_FEATURES, Columns
from byheart.lm.explain.metrics import Ranking
from byheart.lm.explain.regression import Cut, design_matrix


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noise", [0, 1])
def test_each_group_gets_a_balanced_regression_moved_to_its_base_rate(noise):
    random, features = np.random.default_rng(0), ["duplicates", "huffman_bits"]
    values = {"duplicates": random.integers(1, 12, 500).astype(float), "huffman_bits": random.normal(size=500)}
    labels = np.sign(values["duplicates"] - 5.5) * values["huffman_bits"] + noise * random.normal(size=500) > 1.5
    columns = Columns(values, labels, np.where(labels, 1, 4.0), np.arange(500), labels, labels)
    _, predictor = predictors.Fitter(columns, columns, features, 1000).fit([Cut("duplicates", 6)])
    inputs = scale(design_matrix(values, features, 1000))
    for rows in (values["duplicates"] >= 6, values["duplicates"] < 6):
        exact = LogisticRegression(class_weight="balanced", tol=1e-10, max_iter=1000).fit(inputs[rows], labels[rows])
        prior = np.log(labels[rows].sum() / (4 * (~labels[rows]).sum()))
        expected = expit(exact.decision_function(inputs[rows]) + prior)
        np.testing.assert_allclose(predictor.risks(values, 1000)[rows], expected, atol=1e-3)


def test_the_metrics_are_scikit_learns_with_ties_and_weights():
    random = np.random.default_rng(0)
    risks, weights = random.random(300).round(1), random.integers(0, 9, 300).astype(float)
    labels = random.random(300) < risks
    scores = [metrics.precision_score, metrics.recall_score, metrics.f1_score]
    expected = [each(labels, risks >= 0.6, sample_weight=weights) for each in scores]
    expected += [
        each(labels, risks, sample_weight=weights) for each in (metrics.average_precision_score, metrics.roc_auc_score)
    ]
    ranking = Ranking(risks, labels)
    assert ranking.metrics(weights, 0.6)[:5] == pytest.approx(expected)
    f1, _, threshold = ranking.best(weights)
    tried = [metrics.f1_score(labels, risks >= each, sample_weight=weights) for each in (threshold, *set(risks))]
    assert f1 == pytest.approx(tried[0]) == max(tried)


def test_xi_does_not_read_the_order_of_the_rows():
    labels = np.arange(4000) < 1000
    flag = (np.random.default_rng(0).random(4000) < 0.5).astype(float)
    assert abs(analyses.correlate(flag, labels, 0)["xi"]) < 0.06
    assert analyses.correlate(labels * 1.0, labels, 0)["xi"] > 0.99 and analyses.correlate(flag * 0, labels, 0) == {}


def test_the_divergence_is_one_between_distributions():
    random, labels, documents = np.random.default_rng(0), np.arange(1200) < 200, np.arange(1200)
    same = analyses.divergence(random.lognormal(size=1200), labels, documents, random)
    assert same["low"] <= same["chance"] <= same["high"] < 0.06 and same["auc"] == pytest.approx(0.5, abs=0.07)
    apart = analyses.divergence(np.where(labels, 1, 50) + random.random(1200) / 100, labels, documents, random)
    assert apart["divergence"] == pytest.approx(1) == apart["auc"]


@pytest.fixture(scope="module")
def population():
    """Huffman length lowers the risk in duplicated text and raises it elsewhere. One other window in ten is kept."""
    random, count = np.random.default_rng(0), 60_000
    values = {name: random.lognormal(size=count) for name in DATA_FEATURES}
    values |= {
        "duplicates": random.choice([1.0, 2, 30], count),
        "templated": np.zeros(count),
        "huffman_bits": random.normal(size=count),
    }
    extracted = random.random(count) < expit(np.where(values["duplicates"] > 5, -3, 3) * values["huffman_bits"] - 7)
    categories = np.where(values["duplicates"] > 5, "recitation", "recollection")
    whole = Columns(values, extracted, np.where(extracted, 1, 10.0), np.arange(count) // 3, categories, extracted)
    kept = whole.take(extracted | (random.random(count) < 0.1))
    return whole, kept, predictors.study(kept, 1000, 6, seed=0)


def test_the_taxonomy_wins_where_it_is_true_and_the_search_finds_it(population):
    *_, found = population
    scores = {row["predictor"]: row for row in found.tables["predictors"].to_pylist() if row["category"] == "all"}
    assert scores["taxonomic"]["f1_gain_low"] > 0 and scores["partitioned"]["f1_gain_low"] > 0
    assert scores["taxonomic"]["f1_low"] < scores["taxonomic"]["f1"] < scores["taxonomic"]["f1_high"]
    assert found.summary["too_few"] == ["reconstruction"]


def test_risks_and_metrics_are_at_the_natural_base_rate(population):
    whole, _, found = population
    predictor = found.predictors["taxonomic"]
    risks = predictor.risks(whole.values, 1000)
    assert risks.mean() == pytest.approx(whole.extracted.mean(), rel=0.08)  # two standard errors, from 12 seeds
    (row,) = (
        each
        for each in found.tables["predictors"].to_pylist()
        if (each["predictor"], each["category"]) == ("taxonomic", "all")
    )
    assert (
        row["precision_low"]
        < metrics.precision_score(whole.extracted, risks >= predictor.threshold)
        < row["precision_high"]
    )


def test_nothing_is_learned_from_the_test_documents(population, monkeypatch):
    monkeypatch.setattr(predictors, "_RESAMPLES", 2)
    _, kept, found = population
    parts = predictors.split_documents(kept.documents, kept.extracted, 0)
    assert len(set(zip(kept.documents, parts, strict=True))) == len(set(kept.documents))
    spoiled = kept._replace(values={name: np.where(parts == 2, 1e6, each) for name, each in kept.values.items()})
    assert predictors.study(spoiled, 1000, 6, seed=0).predictors == found.predictors


def test_a_few_windows_without_a_mistake_give_no_certainty(monkeypatch):
    random, labels = np.random.default_rng(0), np.arange(200) < 40
    values = {name: np.ones(200) for name in DATA_FEATURES} | {"huffman_bits": 9.0 * labels + random.random(200)}
    columns = Columns(values, labels, np.ones(200), np.arange(200), np.full(200, "recollection"), labels)
    found = predictors.study(columns, 1000, 6, seed=0)
    row = found.tables["predictors"].to_pylist()[0]
    assert (row["extracted"], row["recall"], row["recall_high"], row["f1_gain_low"]) == (8, 1, 1, None)
    monkeypatch.setattr(predictors, "_RESAMPLES", 4000)  # the quantile's Monte Carlo error is then 0.008
    test, baseline = columns.take(np.arange(200) % 5 == 0), found.predictors["baseline"]
    risks = {"baseline": baseline.risks(test.values, 1000)}
    (row,) = predictors._test_metrics({"baseline": baseline}, risks, test, "all", np.ones(40, bool), 0)
    assert row["recall_low"] == pytest.approx(0.025 ** (1 / 8), abs=0.02)  # Clopper-Pearson's, for 8 of 8
    assert analyses.divergence(values["huffman_bits"], labels, np.arange(200), random)["low"] < 0.95
