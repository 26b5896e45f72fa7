import numpy as np
import pytest
from scipy.stats import binomtest

from byheart.stats import GroupedRate


def rate_of(groups, hits, pieces=1):
    rate = GroupedRate()
    for rows in np.array_split(np.arange(len(groups)), pieces):
        rate.add(np.asarray(groups)[rows], np.asarray(hits)[rows])
    return rate.result()


@pytest.mark.parametrize(("hits", "tested"), [(0, 1), (1, 1), (0, 300), (7, 300), (299, 300), (300, 300)])
def test_independent_outcomes_get_the_clopper_pearson_interval(hits, tested):
    rate = rate_of(np.arange(tested), np.arange(tested) < hits)
    assert (rate["low"], rate["high"]) == pytest.approx(tuple(binomtest(hits, tested).proportion_ci()))


def test_copying_outcomes_inside_their_groups_adds_no_certainty():
    hits = np.arange(50) < 4
    once, copied = rate_of(np.arange(50), hits), rate_of(np.arange(50).repeat(20), hits.repeat(20))
    assert (copied["low"], copied["high"]) == pytest.approx((once["low"], once["high"]))


def test_pieces_may_cut_a_group():
    random = np.random.default_rng(0)
    groups, hits = np.sort(random.integers(30, size=500)), random.random(500) < 0.2
    assert rate_of(groups, hits, 77) == pytest.approx(rate_of(groups, hits))


def test_nothing_tested_has_no_rate():
    assert GroupedRate().result() == {"tested": 0, "hits": 0, "rate": None, "low": None, "high": None}


@pytest.mark.parametrize("documents", [10, 200])
def test_the_interval_covers_the_truth_when_hits_come_in_clumps(documents):
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        groups = np.arange(documents).repeat(random.geometric(0.05, documents))
        hits = random.random(len(groups)) < random.beta(0.05, 0.95, documents)[groups]
        rate = rate_of(groups, hits)
        covered += rate["low"] <= 0.05 <= rate["high"]
    assert covered >= 0.94 * 400
