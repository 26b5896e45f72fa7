"""ResMem for numbers: the residual is the target minus the prediction, and there is no temperature."""

import dataclasses
from functools import partial

import numpy as np
import torch

from byheart.neighbors.search import nearest
from byheart.resmem.copies import TuningRows
from byheart.resmem.formulas import Array, Hyperparameters, weigh
from byheart.resmem.tuning import NEIGHBOURS, Grid

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_BLOCK_NUMBERS = 1 << 22


def correction(keys: Array, residuals: Array, queries: Array, params: Hyperparameters, device: str) -> Array:
    """What to add to the predictions for `queries`. `residuals` are (rows, targets)."""
    result = np.zeros((len(queries), residuals.shape[1]))
    if params.strength:
        found = nearest(keys, queries, params.k, device=device)
        weights = params.strength * weigh(torch.from_numpy(found.distances), params.sigma).numpy()
        for rank in range(weights.shape[1]):
            result += weights[:, rank, None] * residuals[found.rows[:, rank]]
    return result


def tune_regression(
    keys: Array, residuals: Array, queries: Array, errors: Array, given: Hyperparameters, keep: list[str], device: str
) -> Hyperparameters:
    """The settings with the least squared error on held-out `queries`, whose own residuals are `errors`."""
    held = TuningRows(keys, residuals, queries, errors)
    found = held.neighbors(partial(nearest, keys, device=device), given.k if "k" in keep else max(NEIGHBOURS))
    errors = errors[held.rows]
    grid = Grid.around(found.distances, given, keep, (1.0,), _STRENGTHS)
    sums = np.zeros((2, len(_STRENGTHS), len(grid.kernels)))  # of each row's gain, and of its square
    step = max(1, _BLOCK_NUMBERS // (found.rows.shape[1] * (len(grid.kernels) + residuals.shape[1])))
    for start in range(0, len(errors), step):
        rows = slice(start, start + step)
        means = grid.weights(torch.from_numpy(found.distances[rows])).numpy() @ residuals[found.rows[rows]]
        for number, strength in enumerate(_STRENGTHS):
            gains = (errors[rows, None] ** 2 - (errors[rows, None] - strength * means) ** 2).sum(2)
            gains *= held.counts[rows, None]
            sums[:, number] += gains.sum(0), (gains**2).sum(0)
    best, kernel = np.unravel_index(sums[0].argmax(), sums[0].shape)
    gain, squares = sums[:, best, kernel]
    k, sigma = grid.kernels[kernel]
    return dataclasses.replace(given, k=k, sigma=sigma, strength=_STRENGTHS[best] if gain > squares**0.5 else 0.0)
