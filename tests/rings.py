"""Classes that a linear model gets only partly right, so that a memory has something to add."""

import numpy as np
from scipy.special import softmax


def rows(count, seed=0):
    """Keys, logits and labels. The logits know the left from the right, and nothing of the ring between."""
    keys = np.random.default_rng(seed).uniform(-2, 2, (count, 2))
    labels = np.where(abs(np.linalg.norm(keys, axis=1) - 1.2) < 0.3, 2, keys[:, 0] > 0)
    return keys, np.column_stack([-keys[:, 0], keys[:, 0], np.zeros(count)]), labels


def slow_scores(stored, keys, logits, k, sigma, temperature):
    residuals = np.eye(logits.shape[1])[stored[2]] - softmax(stored[1] / temperature, 1)
    scores = softmax(logits / temperature, 1)
    for row, key in enumerate(keys):
        distances = np.linalg.norm(stored[0] - key, axis=1)
        near = distances.argsort(kind="stable")[:k]
        scores[row] += softmax(-distances[near] / sigma) @ residuals[near]
    return scores
