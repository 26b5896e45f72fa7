"""Dot products in cheap arithmetic, each with a bound on how wrong it can be."""

import functools
import timeit
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byheart.models.linear import linear
from byheart.neighbors.kernels import in_bytes

Array = NDArray[Any]
Arithmetic = Literal["float32", "bfloat16", "int8"]

_WORTH_IT = 0.8  # of float32's time; coarser bounds leave more to rank afterwards


class Rounded(NamedTuple):
    """Rows as `values` times a step each."""

    values: Tensor
    steps: Array
    lengths: Array  # before rounding
    lost: Array  # the length of what rounding took away

    def part(self, rows: slice) -> "Rounded":
        return Rounded(self.values[rows], self.steps[rows], self.lengths[rows], self.lost[rows])


def rounded(rows: Array, lengths: Array, arithmetic: Arithmetic) -> Rounded:
    if arithmetic == "int8":
        codes, steps, lost = in_bytes(rows)
        return Rounded(torch.from_numpy(codes), steps, lengths, lost)
    values, ones = torch.from_numpy(rows), np.ones(len(rows), np.float32)
    if arithmetic == "float32":
        return Rounded(values, ones, lengths, 0 * ones)
    short = values.bfloat16()
    return Rounded(short, ones, lengths, (values - short).norm(dim=1).numpy())


def multiply(queries: Rounded, keys: Rounded) -> Array:
    """The products (queries, keys), before either side's steps."""
    if keys.values.dtype == torch.int8:
        return torch._int_mm(queries.values, keys.values.T).numpy()
    if keys.values.dtype == torch.bfloat16:
        return (queries.values @ keys.values.T).float().numpy()
    return linear(keys.values, None, pack=False)(queries.values).numpy()


def doubts(queries: Rounded, keys: Rounded) -> Array:
    """For each query, the most that its product with any of the keys is off, per unit of that key's length.

    By Cauchy-Schwarz, from what rounding really took from each side, and from the rounding of the sum.
    """
    with np.errstate(all="ignore"):
        share = (keys.lost / np.maximum(keys.lengths, 1e-30)).max()
        summing = (keys.values.shape[1] + 32) * 2.0**-24 + (2.0**-8 if keys.values.dtype == torch.bfloat16 else 0)
        reach = queries.lengths + queries.lost
        return (1.001 * (queries.lost + reach * (share + summing * (1 + share)))).astype(np.float32)


@functools.cache
def fastest(width: int) -> Arithmetic:
    """The quickest arithmetic on this processor that keeps its bounds. The search's results do not depend on it."""
    coarse: list[Arithmetic] = ["bfloat16", "int8"]
    seconds = {name: _seconds(name, width) for name in coarse if is_sound(name, width)}
    seconds["float32"] = _WORTH_IT * _seconds("float32", width)
    return min(seconds, key=seconds.__getitem__)


def is_sound(arithmetic: Arithmetic, width: int) -> bool:
    rows, queries, keys = _probe(arithmetic, width)
    try:
        found = multiply(queries, keys) * np.outer(queries.steps, keys.steps)
    except (AttributeError, RuntimeError):
        return False
    exact = (torch.from_numpy(rows[: len(found)]).double() @ torch.from_numpy(rows).double().T).numpy()
    return bool((abs(found - exact) <= np.outer(doubts(queries, keys), keys.lengths)).all())


def _probe(arithmetic: Arithmetic, width: int) -> tuple[Array, Rounded, Rounded]:
    # Full-scale values show up an int8 kernel that saturates, as those without VNNI can.
    rows = np.random.default_rng(0).choice(np.array([-1, 1, 0.99], np.float32), (768, width))
    keys = rounded(rows, np.linalg.norm(rows, axis=1), arithmetic)
    return rows, keys.part(slice(256)), keys


def _seconds(arithmetic: Arithmetic, width: int) -> float:
    _, queries, keys = _probe(arithmetic, width)
    return min(timeit.repeat(lambda: multiply(queries, keys), number=1, repeat=5))
