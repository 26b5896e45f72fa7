import numpy as np
import pytest
import torch

from byheart.vision import dejavu
from byheart.vision.layermem import Alignments, alignments
from byheart.vision.unitmem import against_heldout, classmem, shuffled_classmem


def test_choosing_the_top_images_does_not_turn_noise_into_memorization():
    vectors = torch.randn(2, 600, 10, 8, generator=torch.Generator().manual_seed(0))
    scores = Alignments(torch.stack([alignments(each, raw=True) for each in vectors], 1).flatten(1).numpy())
    assert len(scores.most) == 50 and scores.layermem[scores.most, 0].mean() > 0.05
    assert abs(scores.describe(0)["most"]) < 0.03


def test_tiny_distances_far_from_the_origin_survive():
    vectors = 10_000 + torch.tensor([[[0.0, 0], [1, 0]]])
    assert alignments(vectors, raw=True)[0, 0] == 1


def test_the_unitmem_gap_covers_zero_without_memorization_and_not_with_it():
    random = np.random.default_rng(0)

    def activity():  # units are correlated through each image's overall strength
        return random.exponential(size=(30, 20)) * random.exponential(size=(30, 1))

    nulls = [against_heldout(activity(), activity(), "mean", seed) for seed in range(60)]
    assert sum(each["gap_low"] <= 0 <= each["gap_high"] for each in nulls) >= 53
    planted = against_heldout(activity() + 100 * np.eye(30, 20), activity(), "mean", 0)
    assert planted["gap_low"] > 0 and planted["member_share"] == 1 and planted["member_share_low"] > 0.5


def test_classes_weigh_alike_and_shuffled_labels_score_less():
    labels = np.array(["a"] * 10 + ["b"] * 40 + ["c"] * 10)
    activity = np.array([{"a": 6.0, "b": 1.0, "c": 3.0}[each] for each in labels])[:, None]
    assert classmem(activity, labels) == pytest.approx([0.5]) and shuffled_classmem(activity, labels, 0) < 0.3


def test_deja_vu_finds_an_encoder_that_knows_the_class_from_a_corner():
    random, labels = np.random.default_rng(0), np.array(list("abcd") * 50, object)
    public = np.tile(np.eye(4), (50, 1)) + random.normal(0, 0.1, (200, 4))
    knows, guesses = (dejavu.vote(each, labels, public, labels) for each in (public, random.permutation(public)))
    summary = dejavu.summarize([(knows, guesses)], 0)
    assert summary["all"]["trained"] == 1 and summary["all"]["other"] == pytest.approx(0.25, abs=0.1)
    assert summary["confident"]["low"] > 0.4
    assert set(dejavu.outcomes(knows, guesses)) == {"memorized", "correlated"}
    assert set(dejavu.outcomes(guesses, knows)) == {"forgotten", "correlated"}
    assert dejavu.summarize([(guesses, guesses)], 0)["confident"]["gap"] == 0
