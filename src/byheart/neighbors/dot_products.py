"""Dot products in low precision, each with an error bound."""

import functools
import timeit
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from byheart.models.linear import linear
from byheart.neighbors.kernels import Array, quantize

Arithmetic = Literal["float32", "bfloat16", "int8"]

_MOST_TIME_SHARE = 0.8  # of float32's time; coarser bounds leave more to rank afterwards


class Quantized(NamedTuple):
    """Rows as `values` times a scale each."""

    values: Tensor
    scales: Array
    norms: Array  # before rounding
    errors: Array  # the norm of the rounding error

    def part(self, rows: slice) -> "Quantized":
        return Quantized(self.values[rows], self.scales[rows], self.norms[rows], self.errors[rows])


def quantized(rows: Array, norms: Array, arithmetic: Arithmetic) -> Quantized:
    if arithmetic == "int8":
        codes, scales, errors = quantize(rows)
        return Quantized(torch.from_numpy(codes), scales, norms, errors)
    values, ones = torch.from_numpy(rows), np.ones(len(rows), np.float32)
    if arithmetic == "float32":
        return Quantized(values, ones, norms, 0 * ones)
    short = values.bfloat16()
    return Quantized(short, ones, norms, (values - short).norm(dim=1).numpy())


def multiply(queries: Quantized, keys: Quantized) -> Array:
    """The products (queries, keys), before either side's scales."""
    if keys.values.dtype == torch.int8:
        return torch._int_mm(queries.values, keys.values.T).numpy()
    if keys.values.dtype == torch.bfloat16:
        return (queries.values @ keys.values.T).float().numpy()
    return linear(keys.values, None, pack=False)(queries.values).numpy()


def error_bounds(queries: Quantized, keys: Quantized) -> Array:
    """For each query, the most that its product with any of the keys is off, per unit of that key's norm.

    By Cauchy-Schwarz, from the actual rounding error of each side, and from the rounding of the sum.
    """
    with np.errstate(all="ignore"):
        share = (keys.errors / np.maximum(keys.norms, 1e-30)).max()
        summing = (keys.values.shape[1] + 32) * 2.0**-24 + (2.0**-8 if keys.values.dtype == torch.bfloat16 else 0)
        reach = queries.norms + queries.errors
        return (1.001 * (queries.errors + reach * (share + summing * (1 + share)))).astype(np.float32)


@functools.cache
def fastest(width: int) -> Arithmetic:
    """The quickest arithmetic on this processor that keeps its error bounds. Search results do not depend on it."""
    coarse: list[Arithmetic] = ["bfloat16", "int8"]
    seconds = {name: _seconds(name, width) for name in coarse if is_valid(name, width)}
    seconds["float32"] = _MOST_TIME_SHARE * _seconds("float32", width)
    return min(seconds, key=seconds.__getitem__)


def is_valid(arithmetic: Arithmetic, width: int) -> bool:
    rows, queries, keys = _probe(arithmetic, width)
    try:
        found = multiply(queries, keys) * np.outer(queries.scales, keys.scales)
    except (AttributeError, RuntimeError):
        return False
    exact = (torch.from_numpy(rows[: len(found)]).double() @ torch.from_numpy(rows).double().T).numpy()
    return bool((abs(found - exact) <= np.outer(error_bounds(queries, keys), keys.norms)).all())


def _probe(arithmetic: Arithmetic, width: int) -> tuple[Array, Quantized, Quantized]:
    # Full-scale values show up an int8 kernel that saturates, as those without VNNI can.
    rows = np.random.default_rng(0).choice(np.array([-1, 1, 0.99], np.float32), (768, width))
    keys = quantized(rows, np.linalg.norm(rows, axis=1), arithmetic)
    return rows, keys.part(slice(256)), keys


def _seconds(arithmetic: Arithmetic, width: int) -> float:
    _, queries, keys = _probe(arithmetic, width)
    return min(timeit.repeat(lambda: multiply(queries, keys), number=1, repeat=5))
