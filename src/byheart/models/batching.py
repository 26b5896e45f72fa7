"""Batches of sequences that differ in length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MIN_FILL = 0.85  # of the longest in its batch, which bounds what padding wastes


def by_length(lengths: NDArray[Any], tokens: int, most: int | None = None) -> Iterator[NDArray[np.int64]]:
    """The indices of sequences of similar length, longest first, in batches of `most`, or else `tokens` once padded."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        longest = max(int(lengths[order[start]]), 1)
        batch = order[start : start + (most or max(1, tokens // longest))]
        batch = batch[: max(1, int((lengths[batch] > _MIN_FILL * longest).sum()))]
        yield batch
        start += len(batch)


def padded(sequences: Sequence[NDArray[Any]]) -> tuple[Tensor, Tensor]:
    """The ids, padded on the right so that no position moves, and which of them are real."""
    lengths = np.array([len(each) for each in sequences])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate(sequences)
    return torch.from_numpy(tokens), torch.from_numpy(real)
