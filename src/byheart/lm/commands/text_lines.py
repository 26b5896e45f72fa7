"""A plain text file is one document. These find the lines of it, from 1, that hold a value or a run of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokenizer import decode
from byheart.lm.pii import holds

_AROUND = 8  # characters on each side, which tell a value from a part of a longer one
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Sequences:
    """Token sequences of one length, to be looked for at once."""

    def __init__(self, sequences: list[NDArray[Any]]) -> None:
        rows = np.array(sequences, np.uint64)
        self.length = rows.shape[1]
        self._known, self._hashes = {row.tobytes() for row in rows}, np.unique(_hashed(rows))

    def starts_in(self, tokens: NDArray[Any]) -> list[int]:
        rows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), self.length)
        hashes = _hashed(rows)
        alike = self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip") == hashes
        return [start for start in np.flatnonzero(alike).tolist() if rows[start].tobytes() in self._known]


def _hashed(rows: NDArray[np.uint64]) -> NDArray[np.uint64]:
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes = hashes * _MULTIPLIER + column
    return hashes


def of_values(text: str, tested: dict[str, int]) -> Iterator[tuple[int, str]]:
    """Each line with a value on it. `tested` says in how many places the audit took each value for a secret."""
    breaks = [each.start() for each in re.finditer("\n", text)]
    for value, places in tested.items():
        starts = [each.start() for each in re.finditer(re.escape(value), text)]
        alone = [at for at in starts if holds(text[max(0, at - _AROUND) : at + len(value) + _AROUND], value)]
        for at in alone if len(alone) >= places else starts:  # a user's pattern can match inside a word
            yield from ((line, value) for line, _ in _numbered(value, bisect_left(breaks, at) + 1))


def of_sequences(
    tokens: NDArray[Any], wanted: Sequences, passages: list[dict[str, Any]], load_tokenizer: Callable[[], Any]
) -> Iterator[tuple[int, str]]:
    """Each line with a wanted sequence on it, and that text.

    The document's `passages` know their lines, so the tokenizer is loaded only for a copy outside them.
    """
    firsts, inside, others = [each["start"] for each in passages], set(), []
    for start in wanted.starts_in(tokens):
        number = bisect_right(firsts, start) - 1
        if number >= 0 and start + wanted.length <= firsts[number] + passages[number]["tokens"]:
            inside.add(number)
        else:
            others.append(start)
    for number in sorted(inside):
        yield from _numbered(passages[number]["text"], passages[number]["line"])
    line, since = 1, 0
    for start in others:
        line, since = line + decode(load_tokenizer(), tokens[since:start]).count("\n"), start
        yield from _numbered(decode(load_tokenizer(), tokens[start : start + wanted.length]), line)


def _numbered(text: str, first: int) -> Iterator[tuple[int, str]]:
    return ((line, part) for line, part in enumerate(text.split("\n"), first) if part.strip())
