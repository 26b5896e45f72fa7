"""Copies of a row must not mislead tuning, and equal keys of categorical data must still teach it."""

from functools import partial

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.linear_model import LinearRegression, LogisticRegression

from byheart import ResMem, ResMemClassifier, ResMemRegressor
from byheart.neighbors.search import nearest
from byheart.resmem.copies import TuningRows, holdout_mask

X, Y = make_classification(4000, n_features=10, n_informative=5, n_clusters_per_class=1, flip_y=0.3, random_state=0)
BASE = LogisticRegression().fit(X[:2000], Y[:2000])
ROWS = X, BASE.predict_log_proba(X), Y
TRAIN, TEST = [each[:2000] for each in ROWS], [each[2000:] for each in ROWS]


def gain(memory):
    return (memory.predict(*TEST[:2]) == TEST[2]).mean() - BASE.score(TEST[0], TEST[2])


@pytest.mark.parametrize("copies", [2, 6])
def test_a_classifier_gains_although_every_row_is_repeated(copies):
    wrapped = ResMemClassifier(LogisticRegression()).fit(TRAIN[0].repeat(copies, 0), TRAIN[2].repeat(copies))
    assert wrapped.score(TEST[0], TEST[2]) >= BASE.score(TEST[0], TEST[2]) and wrapped.memory_._tuning["stored"] == 0


def test_a_regressor_does_not_learn_repeated_noise():
    noisy = X[:500, 0] + np.random.default_rng(0).normal(size=500)
    wrapped = ResMemRegressor(LinearRegression()).fit(X[:500].repeat(2, 0), noisy.repeat(2))
    assert ((wrapped.predict(TEST[0]) - TEST[0][:, 0]) ** 2).mean() < 0.05


def test_tuning_on_the_stored_rows_leaves_each_one_out():
    assert gain(ResMem().fit(*TRAIN).tune(*TRAIN)) > 0.005


def test_the_command_keeps_copies_together(cli, tmp_path):
    keys, logits, labels = (each.repeat(2, 0) for each in TRAIN)
    np.savez(tmp_path / "rows.npz", keys=keys, logits=logits, labels=labels)
    cli("resmem", "fit", tmp_path / "rows.npz", "--out", tmp_path / "store")
    memory = ResMem.load(tmp_path / "store")
    assert (memory._tuning["rows"], memory._tuning["stored"]) == (400, 0) and gain(memory) >= 0


@pytest.mark.parametrize("count", [1, 7, 1000])
def test_the_neighbours_are_the_nearest_rows_that_are_no_copies(count):
    keys = X[:60].repeat([70, 20, 2, *[1] * 57], 0)
    labels = np.zeros(len(keys), int)
    held = TuningRows(keys, labels, keys[::-1] * (1 + 1e-9), labels)
    found = held.neighbors(partial(nearest, keys), count)
    assert held.counts.tolist() == [*[1] * 57, 2, 20, 70]
    for key, rows in zip(keys[::-1][held.rows], found.rows, strict=True):
        distances = np.linalg.norm(keys - key, axis=1)
        others = [row for row in distances.argsort(kind="stable") if distances[row]]
        assert rows.tolist() == others[: min(count, len(keys) - 70)]


def test_a_class_is_not_held_back_whole_with_its_copies():
    keys, labels = np.vstack([X[:10], X[:1]]), np.array([0] * 10 + [1])
    assert not any(holdout_mask(keys, labels, 0.9, np.random.default_rng(seed))[[0, 10]].any() for seed in range(5))


def test_rows_of_the_same_categories_are_separate_examples():
    bits = np.random.default_rng(0).integers(2, size=(900, 5))
    parity = bits.sum(1) % 2  # only an equal key tells anything about it
    assert ResMemClassifier(LogisticRegression()).fit(bits[:600], parity[:600]).score(bits[600:], parity[600:]) == 1
