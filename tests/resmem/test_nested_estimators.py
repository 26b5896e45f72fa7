"""Pipelines, class weights and thresholds count wherever scikit-learn's wrappers put them."""

import numpy as np
import pandas as pd
import pytest
import rings
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_digits, make_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RANSACRegressor, Ridge
from sklearn.metrics import balanced_accuracy_score, f1_score, make_scorer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.class_weight import compute_sample_weight

from byheart import ResMem, ResMemClassifier, ResMemRegressor

(POINTS, _, RINGS), (TEST_POINTS, _, TEST_RINGS) = rings.rows(600), rings.rows(300, 1)
UNTUNED = {"k": 5, "sigma": 1.0, "temperature": 1.0}


def rare(seed=0):
    X, y = make_classification(8000, weights=[0.95], random_state=seed)
    return X[:4000], y[:4000], X[4000:], y[4000:]


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def searched(estimator):
    return GridSearchCV(estimator, {}, cv=2)


def balanced():
    return LogisticRegression(class_weight="balanced")


def assert_stays_balanced(wrapped, X, y):
    assert (
        balanced_accuracy_score(y, wrapped.predict(X))
        > balanced_accuracy_score(y, wrapped.estimator_.predict(X)) - 0.02
    )


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_class_weights_are_not_tuned_away(seed):
    X, y, *test = rare(seed)
    assert_stays_balanced(ResMemClassifier(balanced()).fit(X, y), *test)


def test_a_weighted_classifier_is_still_lifted():
    wrapped = ResMemClassifier(balanced()).fit(POINTS, RINGS)
    assert balanced_accuracy_score(TEST_RINGS, wrapped.predict(TEST_POINTS)) > 0.9


@pytest.mark.filterwarnings("ignore:No correction")
@pytest.mark.parametrize("validation", [False, True])
def test_the_sample_weights_of_a_fitted_estimator_are_not_tuned_away(validation):
    X, y, test, truth = rare()
    base = scaled(LogisticRegression()).fit(
        X, y, logisticregression__sample_weight=compute_sample_weight("balanced", y)
    )
    given = {"X_val": test[:1000], "y_val": truth[:1000]} if validation else {}
    wrapped = ResMemClassifier(base).fit(X, y, **given)
    assert_stays_balanced(wrapped, test[1000:], truth[1000:])
    common, scarce = wrapped.memory_._class_weights()
    assert scarce / common == pytest.approx((y == 0).sum() / y.sum(), rel=0.15)


@pytest.mark.parametrize(
    ("base", "ratio"),
    [
        (searched(scaled(searched(balanced()))), 4),
        (GridSearchCV(LogisticRegression(), {"class_weight": [{"rare": 7}]}, cv=2), 7),
        (OneVsRestClassifier(scaled(LinearSVC(class_weight="balanced"))), 4),
        (ensemble.BaggingClassifier(LogisticRegression(class_weight={1: 3}), 2), 3),
        (ensemble.VotingClassifier([("a", balanced()), ("b", LogisticRegression())]), 2),
        (ensemble.StackingClassifier([("a", LogisticRegression())], balanced(), cv=2), 4),
        (FixedThresholdClassifier(scaled(balanced()), threshold=0.25), 12),
        (GaussianNB(priors=[0.5, 0.5]), 4),
        (CalibratedClassifierCV(balanced(), cv=2), 1),
        (LogisticRegression(), 1),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_class_weights_are_found(base, ratio, frozen):
    labels = np.where(POINTS[:, 0].argsort().argsort() < 120, "rare", "common")
    base = FrozenEstimator(clone(base).fit(POINTS, labels)) if frozen else base
    weights = ResMemClassifier(base, **UNTUNED).fit(POINTS, labels).memory_._class_weights()
    assert (1 if weights is None else weights[1] / weights[0]) == pytest.approx(ratio)


def test_the_luck_of_a_seed_is_not_taken_for_sample_weights():
    pixels, digits = load_digits(return_X_y=True)
    forest = ensemble.RandomForestClassifier(10, random_state=0).fit(pixels, digits).set_params(random_state=1)
    assert ResMemClassifier(forest, **UNTUNED).fit(pixels, digits).memory_._class_weights() is None


def test_class_weights_scale_the_neighbours_votes_in_a_saved_memory_too(tmp_path):
    wrapped = ResMemClassifier(LogisticRegression(class_weight={2: 5}), **UNTUNED).fit(POINTS, RINGS)
    wrapped.memory_.save(tmp_path / "store")
    memory, base = ResMem.load(tmp_path / "store"), wrapped.estimator_
    found = memory.neighbors(TEST_POINTS)
    weights = np.exp(-found.distances) * np.where(found.labels == 2, 5, 1)
    np.testing.assert_allclose(found.weights, weights / weights.sum(1, keepdims=True))
    residuals = (np.eye(3)[RINGS] - base.predict_proba(POINTS))[found.ids]
    expected = base.predict_proba(TEST_POINTS) + (found.weights[..., None] * residuals).sum(1)
    np.testing.assert_allclose(memory.scores(TEST_POINTS, base.predict_log_proba(TEST_POINTS)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "base",
    [
        FixedThresholdClassifier(LogisticRegression(), threshold=0.1),
        searched(scaled(FixedThresholdClassifier(LogisticRegression(), threshold=0.3, pos_label=0))),
        FixedThresholdClassifier(LinearSVC(), threshold=-0.5),
        FixedThresholdClassifier(LogisticRegression(), threshold=1, pos_label=0, response_method="decision_function"),
        TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=10),
        TunedThresholdClassifierCV(GaussianNB(), scoring=make_scorer(f1_score, pos_label=0), cv=2, thresholds=10),
    ],
)
def test_without_a_correction_a_threshold_decides_as_in_the_base(base):
    X, y, test, _ = rare()
    wrapped = ResMemClassifier(base, **UNTUNED).fit(X[:1000], y[:1000])
    expected = wrapped.estimator_.predict(test).tolist()
    for wrapped.memory_.strength in (0, 1e-9):
        assert wrapped.predict(test).tolist() == expected
    if hasattr(base, "predict_proba"):
        np.testing.assert_allclose(wrapped.predict_proba(test), wrapped.estimator_.predict_proba(test), atol=1e-6)


def test_a_threshold_applies_to_the_corrected_probabilities():
    wrapped = ResMemClassifier(FixedThresholdClassifier(LogisticRegression(), threshold=0.1)).fit(POINTS, RINGS == 2)
    probabilities, decided = wrapped.predict_proba(TEST_POINTS)[:, 1], wrapped.predict(TEST_POINTS)
    assert decided.tolist() == (probabilities >= 0.1).tolist() != (probabilities >= 0.5).tolist()
    assert decided[TEST_RINGS == 2].mean() > 0.95 and decided[TEST_RINGS != 2].mean() < 0.3


@pytest.mark.parametrize(
    "wrap",
    [
        TransformedTargetRegressor,
        lambda each: searched(TransformedTargetRegressor(searched(each))),
        lambda each: make_pipeline(FunctionTransformer(), "passthrough", TransformedTargetRegressor(each)),
        lambda each: ensemble.VotingRegressor([("raw", Ridge()), ("scaled", each)]),
        lambda each: ensemble.StackingRegressor([("scaled", each)], cv=2),
        lambda each: ensemble.BaggingRegressor(each, 2, random_state=0),
        lambda each: RANSACRegressor(each, min_samples=0.9, max_trials=2, random_state=0),
    ],
)
def test_keys_come_from_a_pipeline_inside_wrappers(wrap):
    train, test = (pd.DataFrame(each * [1, 1e4], columns=["a", "b"]) for each in (POINTS, TEST_POINTS))
    wrapped = ResMemRegressor(wrap(scaled(Ridge()))).fit(train, np.sin(3 * POINTS[:, 0]))
    assert wrapped.score(test, np.sin(3 * TEST_POINTS[:, 0])) > 0.9


@pytest.mark.parametrize("frozen", [False, True])
def test_keys_come_from_a_calibrated_text_pipeline(frozen):
    texts, labels = ["red apple", "green apple", "red car", "green car"] * 10, ["a", "b", "b", "a"] * 10
    base = make_pipeline(TfidfVectorizer(), LinearSVC())
    calibrated = CalibratedClassifierCV(FrozenEstimator(base.fit(texts, labels)) if frozen else base, cv=2)
    assert ResMemClassifier(calibrated).fit(texts, labels).score(texts, labels) == 1


@pytest.mark.parametrize(
    "wrap",
    [
        scaled,
        lambda each: searched(scaled(scaled(each))),
        lambda each: FrozenEstimator(scaled(each).fit(POINTS, RINGS)),
        lambda each: ensemble.StackingClassifier([("bayes", GaussianNB())], each, cv=2),
    ],
)
def test_pairwise_scores_are_not_read_as_classes(wrap):
    wrapped = ResMemClassifier(wrap(SVC(decision_function_shape="ovo")), **UNTUNED).fit(POINTS, RINGS)
    wrapped.memory_.strength = 1e-9
    assert wrapped.predict(TEST_POINTS).tolist() == wrapped.estimator_.predict(TEST_POINTS).tolist()
