"""The two-model Deja Vu test of Meehan et al. (arXiv 2304.13850).

Each encoder predicts an image's class from a corner of it, by its nearest neighbours among labelled images that
neither saw. The score is the accuracy of the encoder that trained on the image minus that of the other.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from byheart.neighbors.search import nearest
from byheart.stats import paired_interval

Array = NDArray[Any]

_CONFIDENT_SHARE = 0.2
_MAX_NEIGHBOURS = 100
_RESAMPLES = 1000
_OUTCOMES = np.array([["unassociated", "forgotten"], ["memorized", "correlated"]])  # [trained correct][other correct]


class Votes(NamedTuple):
    correct: NDArray[np.bool_]
    confidence: Array  # minus the entropy of the neighbours' labels
    true_share: Array  # of the neighbours that have the image's label


def neighbour_count(public_labels: Array) -> int:
    """The paper's 100, or a quarter of a class where classes are smaller."""
    return max(1, min(_MAX_NEIGHBOURS, len(public_labels) // len(set(public_labels)) // 4))


def vote(corners: Array, labels: Array, public: Array, public_labels: Array) -> Votes:
    classes, numbers = np.unique(np.concatenate([labels, public_labels]), return_inverse=True)
    truth, rows = numbers[: len(labels)], np.arange(len(labels))
    found = numbers[len(labels) :][nearest(public, corners, neighbour_count(public_labels)).rows]
    shares = np.stack([np.bincount(each, minlength=len(classes)) for each in found]) / found.shape[1]
    # Of equally common labels, the one with the nearest neighbour wins.
    predicted = found[rows, np.take_along_axis(shares, found, 1).argmax(1)]
    return Votes(predicted == truth, -entr(np.sort(shares)).sum(1), shares[rows, truth])


def outcomes(trained: Votes, other: Votes) -> list[str]:
    return _OUTCOMES[trained.correct.astype(int), other.correct.astype(int)].tolist()


def summarize(directions: list[tuple[Votes, Votes]], seed: int) -> dict[str, dict[str, float]]:
    """Accuracy of the encoder that trained on the images and of the other, averaged over the directions."""
    random = np.random.default_rng(seed)

    def confident(resample: bool) -> Array:
        accuracies = []
        for both in directions:
            count = len(both[0].correct)
            rows = random.integers(count, size=count) if resample else random.permutation(count)  # breaks ties
            kept = math.ceil(_CONFIDENT_SHARE * count)
            tops = [rows[np.argsort(-each.confidence[rows], kind="stable")[:kept]] for each in both]
            accuracies.append([each.correct[top].mean() for each, top in zip(both, tops, strict=True)])
        return np.mean(accuracies, 0)

    trained, other = (np.concatenate([both[side].correct for both in directions]).astype(float) for side in (0, 1))
    top = confident(resample=False)
    low, high = np.quantile([-np.diff(confident(resample=True))[0] for _ in range(_RESAMPLES)], [0.025, 0.975])
    names = ["trained", "other", "gap", "low", "high"]
    return {
        "all": dict(zip(names, [trained.mean(), other.mean(), *paired_interval(trained, other)], strict=True)),
        "confident": dict(zip(names, [*top, top[0] - top[1], low, high], strict=True)),
    }
