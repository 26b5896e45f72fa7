"""Exact counts of token sequences, by one pass over the corpus with a rolling hash.

The wanted sequences go into a hash table behind a bit filter. A hash only proposes a match: each one is
confirmed token by token.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.compiling import compiled
from byheart.data.tokens.mapped_array import Array, Concatenated, Tokens

_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that no token is ever multiplied away
_FILTER_BITS_PER_SLOT = 4  # as a power of two
_TOKENS_PER_THREAD = 1 << 20
_GATHERED = 1 << 15


def count_sequences(
    tokens: Tokens, ends: Array, pool: Tokens, starts: Array, length: int, threads: int | None = None
) -> NDArray[np.int64]:
    """How often each `pool[start : start + length]` occurs inside a document of `tokens`.

    `ends` holds where each document ends. Overlapping occurrences all count. `pool` may be `tokens` itself.
    """
    (pool, starts), slot_bits = _gathered(pool, starts, length), max(10, (2 * len(starts)).bit_length())
    table, hashes, bits, first_equal = _index(pool, starts, length, slot_bits)
    threads = threads or max(1, min(_cores(), len(tokens) // _TOKENS_PER_THREAD))

    def scan(thread: int) -> Array:
        counts = np.zeros(len(starts), np.int64)
        for _, text, own_ends, width, _ in _segments(tokens, ends, length):
            low, high = width * thread // threads, width * (thread + 1) // threads
            _scan(text, own_ends, low, high, pool, starts, length, table, hashes, bits, slot_bits, counts, counts[:0])
        return counts

    with ThreadPoolExecutor(threads) as executor:
        counts = sum(executor.map(scan, range(threads)), np.zeros(len(starts), np.int64))
    return counts[first_equal]


def first_places(tokens: Tokens, ends: Array, pool: Array, starts: Array, length: int) -> NDArray[np.int64]:
    """Where each `pool[start : start + length]` occurs inside a document of `tokens`, or -1."""
    slot_bits, places = max(10, (2 * len(starts)).bit_length()), np.full(len(starts), -1)
    table, hashes, bits, first_equal = _index(pool, starts, length, slot_bits)
    for _, text, own_ends, width, at in _segments(tokens, ends, length):
        counts, firsts = np.zeros((2, len(starts)), np.int64)
        _scan(text, own_ends, 0, width, pool, starts, length, table, hashes, bits, slot_bits, counts, firsts)
        places = np.where((places < 0) & (counts > 0), at + firsts, places)
    return places[first_equal]


def documents_holding(tokens: Tokens, ends: Array, starts: Array, length: int) -> list[list[int]]:
    """For each distinct `tokens[start : start + length]`, the documents that hold it, in order."""
    (pool, starts), slot_bits = _gathered(tokens, starts, length), max(10, (2 * len(starts)).bit_length())
    table, hashes, _, _ = _index(pool, starts, length, slot_bits)
    holders: dict[int, dict[int, None]] = {}
    for first, text, own_ends, _, _ in _segments(tokens, ends, length):
        for query, document in _holders(text, own_ends, pool, starts, length, table, hashes, slot_bits):
            holders.setdefault(query, {})[first + document] = None
    return list(map(list, holders.values()))


def _gathered(pool: Tokens, starts: Array, length: int) -> tuple[Array, Array]:
    """The sequences in one plain array, and where they start in it."""
    if not isinstance(pool, Concatenated):
        return pool, starts
    batches = np.split(starts, range(_GATHERED, len(starts), _GATHERED))
    rows = np.concatenate([pool[batch[:, None] + np.arange(length)] for batch in batches])
    return rows.ravel(), np.arange(len(starts)) * length


def _segments(tokens: Tokens, ends: Array, length: int) -> Iterator[tuple[int, Array, Array, int, int]]:
    """Each piece, and each join that a document crosses: its first document, tokens, ends, starts and place."""
    if not isinstance(tokens, Concatenated):
        yield 0, tokens, ends, len(tokens), 0
        return
    for start, piece in tokens.placed_pieces():
        end, segments = start + len(piece), [(start, piece, len(piece))]
        if ends[np.searchsorted(ends, end)] != end and (overlap := max(start, end - length + 1)) < end:
            segments.append((overlap, tokens[overlap : end + length - 1], end - overlap))
        for at, text, width in segments:
            first, last = np.searchsorted(ends, at, "right"), np.searchsorted(ends, at + len(text))
            yield int(first), text, np.minimum(ends[first : last + 1] - at, len(text)), width, at


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (allowed := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # as a cluster sets it for each worker
        cores = min(cores, int(allowed))
    return min(cores, 16)  # each thread has its own counts, and memory bandwidth runs out first


@compiled(inline="always")
def _roll(value: Any, token: Any) -> Any:
    return (value + np.uint64(token)) * _BASE


@compiled(inline="always")
def _equal(a: Array, a_start: int, b: Array, b_start: int, length: int) -> bool:
    for step in range(length):  # noqa: SIM110 (numba compiles no generator)
        if a[a_start + step] != b[b_start + step]:
            return False
    return True


@compiled(inline="always")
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


@compiled(nogil=True)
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


@compiled(nogil=True)
def _scan(
    tokens: Array, ends: Array, low: int, high: int, pool: Array, starts: Array, length: int,
    table: Array, hashes: Array, bits: Array, slot_bits: int, counts: Array, firsts: Array,
) -> None:  # fmt: skip
    """Add the occurrences that begin in `tokens[low:high]` to `counts`. Unless it is empty, `firsts` gets a place."""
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
                        if len(firsts) and not counts[found]:
                            firsts[found] = at
                        counts[found] += 1
                value -= np.uint64(tokens[at]) * oldest
        begin = ends[document]
        document += 1


@compiled(nogil=True)
def _holders(
    tokens: Array, ends: Array, pool: Array, starts: Array, length: int, table: Array, hashes: Array, slot_bits: int
) -> list[tuple[int, int]]:
    pairs = [(0, 0)][:0]  # an empty list whose type numba can infer
    last, oldest = np.full(len(starts), -1), np.uint64(1)
    for _ in range(length):
        oldest *= _BASE
    for document in range(len(ends)):
        begin, value = ends[document - 1] if document else 0, np.uint64(0)
        for end in range(begin, ends[document]):
            value, at = _roll(value, tokens[end]), end + 1 - length
            if at >= begin:
                found = table[_slot(value, tokens, at, pool, starts, length, table, hashes, slot_bits)]
                if found >= 0 and last[found] != document:
                    last[found] = document
                    pairs.append((int(found), document))
                value -= np.uint64(tokens[at]) * oldest
    return pairs
