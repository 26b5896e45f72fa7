"""Exact nearest neighbours."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_DISTANCES = 1 << 22


def nearest(keys: NDArray[Any], queries: NDArray[Any], count: int) -> NDArray[np.int64]:
    """The rows of each query's `count` nearest keys by Euclidean distance, nearest first; ties go by row."""
    # Far from the origin, |q|^2 - 2qk + |k|^2 loses the differences that matter.
    centre = keys.mean(0, dtype=np.float64).round()
    keys, queries = keys - centre, queries - centre
    lengths, step = (keys * keys).sum(1), max(1, _BLOCK_DISTANCES // len(keys))
    blocks = (lengths - 2 * queries[start : start + step] @ keys.T for start in range(0, len(queries), step))
    return np.concatenate([block.argsort(1, kind="stable")[:, :count] for block in blocks])
