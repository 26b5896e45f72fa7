"""Exact counts of token sequences, by one pass over the corpus with a rolling hash.

The wanted sequences go into a hash table behind a bit filter. A hash only proposes a match: each one is
confirmed token by token.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that no token is ever multiplied away
_FILTER_BITS_PER_SLOT = 4  # as a power of two
_TOKENS_PER_THREAD = 1 << 20


def count_sequences(
    tokens: Array, ends: Array, pool: Array, starts: Array, length: int, threads: int | None = None
) -> NDArray[np.int64]:
    """How often each `pool[start : start + length]` occurs inside a document of `tokens`.

    `ends` holds where each document ends. Overlapping occurrences all count. `pool` may be `tokens` itself.
    """
    slot_bits = max(10, (2 * len(starts)).bit_length())
    table, hashes, bits, first_equal = _index(pool, starts, length, slot_bits)
    threads = threads or max(1, min(_cores(), len(tokens) // _TOKENS_PER_THREAD))
    edges = [len(tokens) * number // threads for number in range(threads + 1)]

    def scan(low: int, high: int) -> Array:
        return _scan(tokens, ends, low, high, pool, starts, length, table, hashes, bits, slot_bits)

    with ThreadPoolExecutor(threads) as executor:
        counts = sum(executor.map(scan, edges, edges[1:]), np.zeros(len(starts), np.int64))
    return counts[first_equal]


def documents_holding(tokens: Array, ends: Array, starts: Array, length: int) -> list[list[int]]:
    """For each distinct `tokens[start : start + length]`, the documents that hold it, in order."""
    slot_bits = max(10, (2 * len(starts)).bit_length())
    table, hashes, _, _ = _index(tokens, starts, length, slot_bits)
    holders: dict[int, list[int]] = {}
    for query, document in _holders(tokens, ends, starts, length, table, hashes, slot_bits):
        holders.setdefault(query, []).append(document)
    return list(holders.values())


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)  # each thread has its own counts, and memory bandwidth runs out first


@numba.njit(cache=True, inline="always")
def _roll(value: Any, token: Any) -> Any:
    return (value + np.uint64(token)) * _BASE


@numba.njit(cache=True, inline="always")
def _equal(a: Array, a_start: int, b: Array, b_start: int, length: int) -> bool:
    for step in range(length):  # noqa: SIM110 (numba compiles no generator)
        if a[a_start + step] != b[b_start + step]:
            return False
    return True


@numba.njit(cache=True, inline="always")
def _slot(
    value: Any, text: Array, at: int, pool: Array, starts: Array, length: int,
    table: Array, hashes: Array, slot_bits: int,
) -> int:  # fmt: skip
    """The slot that holds the sequence at `text[at:]`, or the empty one where it would go."""
    slot = np.int64(value >> np.uint64(64 - slot_bits))
    while table[slot] >= 0:
        if hashes[table[slot]] == value and _equal(text, at, pool, starts[table[slot]], length):
            break
        slot = (slot + 1) & (len(table) - 1)
    return slot  # type: ignore[return-value]


@numba.njit(cache=True, nogil=True)
def _index(pool: Array, starts: Array, length: int, slot_bits: int) -> tuple[Array, Array, Array, Array]:
    table = np.full(1 << slot_bits, -1, np.int32)
    hashes = np.zeros(len(starts), np.uint64)
    bits = np.zeros(1 << (slot_bits + _FILTER_BITS_PER_SLOT - 3), np.uint8)
    first_equal = np.empty(len(starts), np.int32)
    for query, start in enumerate(starts):
        value = np.uint64(0)
        for at in range(start, start + length):
            value = _roll(value, pool[at])
        hashes[query] = value
        slot = _slot(value, pool, start, pool, starts, length, table, hashes, slot_bits)
        if table[slot] < 0:
            table[slot] = query
        first_equal[query] = table[slot]
        bit = np.int64(value >> np.uint64(64 - slot_bits - _FILTER_BITS_PER_SLOT))
        bits[bit >> 3] |= 1 << (bit & 7)
    return table, hashes, bits, first_equal


@numba.njit(cache=True, nogil=True)
def _scan(
    tokens: Array, ends: Array, low: int, high: int, pool: Array, starts: Array, length: int,
    table: Array, hashes: Array, bits: Array, slot_bits: int,
) -> Array:  # fmt: skip
    """The counts of the occurrences that begin in `tokens[low:high]`."""
    counts = np.zeros(len(starts), np.int64)
    shift = np.uint64(64 - slot_bits - _FILTER_BITS_PER_SLOT)
    oldest = np.uint64(1)  # the weight of the token that leaves the window
    for _ in range(length):
        oldest *= _BASE
    document = np.searchsorted(ends, low, side="right")
    begin = low
    while begin < high:
        stop = min(high, ends[document] - length + 1)
        if begin < stop:
            value = np.uint64(0)
            for at in range(begin, begin + length - 1):
                value = _roll(value, tokens[at])
            found, found_at, run_end = -1, -2, 0
            for at in range(begin, stop):
                value = _roll(value, tokens[at + length - 1])
                bit = np.int64(value >> shift)
                if bits[bit >> 3] >> (bit & 7) & 1:
                    # Inside a run of one token the window does not change, so neither does the answer.
                    run_end = max(run_end, at)
                    while run_end < at + length and at > 0 and tokens[run_end] == tokens[run_end - 1]:
                        run_end += 1
                    if not (found_at == at - 1 and run_end == at + length):
                        found = table[_slot(value, tokens, at, pool, starts, length, table, hashes, slot_bits)]
                    found_at = at
                    if found >= 0:
                        counts[found] += 1
                value -= np.uint64(tokens[at]) * oldest
        begin = ends[document]
        document += 1
    return counts


@numba.njit(cache=True, nogil=True)
def _holders(
    tokens: Array, ends: Array, starts: Array, length: int, table: Array, hashes: Array, slot_bits: int
) -> list[tuple[int, int]]:
    pairs, last, oldest = [(0, 0)][:0], np.full(len(starts), -1), np.uint64(1)
    for _ in range(length):
        oldest *= _BASE
    for document in range(len(ends)):
        begin, value = ends[document - 1] if document else 0, np.uint64(0)
        for end in range(begin, ends[document]):
            value, at = _roll(value, tokens[end]), end + 1 - length
            if at >= begin:
                found = table[_slot(value, tokens, at, tokens, starts, length, table, hashes, slot_bits)]
                if found >= 0 and last[found] != document:
                    last[found] = document
                    pairs.append((int(found), document))
                value -= np.uint64(tokens[at]) * oldest
    return pairs
