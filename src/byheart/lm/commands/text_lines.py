"""A plain text file is one document. These find the lines of it, from 1, that hold a value or a run of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator
from typing import Any

from numpy.typing import NDArray

from byheart.data.tokenizer import decode
from byheart.lm.audit_tests.common.targets import Row
from byheart.lm.pii import holds

_AROUND = 8  # characters on each side, which tell a value from a part of a longer one
_GUESSED_TOKENS = 4  # a passage often begins or ends with fewer of a neighbouring line


def starts_of(wanted: Container[bytes], length: int, tokens: NDArray[Any]) -> list[int]:
    """Where the `wanted` sequences begin. Each is the bytes of `length` tokens of the same type as `tokens`."""
    raw, width, size = tokens.tobytes(), tokens.itemsize, length * tokens.itemsize
    return [at // width for at in range(0, len(raw) - size + 1, width) if raw[at : at + size] in wanted]


def of_values(text: str, tested: dict[str, int]) -> Iterator[tuple[int, str]]:
    """Each line with a value on it. `tested` says in how many places the audit took each value for a secret."""
    breaks = [each.start() for each in re.finditer("\n", text)]
    for value, places in tested.items():
        starts = [each.start() for each in re.finditer(re.escape(value), text)]
        alone = [at for at in starts if holds(text[max(0, at - _AROUND) : at + len(value) + _AROUND], value)]
        for at in alone if len(alone) >= places else starts:  # a user's pattern can match inside a word
            yield from ((line, value) for line, _ in _numbered(value, bisect_left(breaks, at) + 1))


def of_sequences(
    tokens: NDArray[Any], starts: list[int], length: int, passages: list[Row], load_tokenizer: Callable[[], Any]
) -> Iterator[tuple[int, str]]:
    """Each line with one of the sequences at `starts` on it, and that text.

    The document's `passages` know their lines, so the tokenizer is loaded only for a copy outside them.
    """
    firsts, inside, others = [each["start"] for each in passages], set(), list[list[int]]()
    for start in starts:
        number = bisect_right(firsts, start) - 1
        if number >= 0 and start + length <= firsts[number] + passages[number]["tokens"]:
            inside.add(number)
        elif others and start < others[-1][1]:
            others[-1][1] = start + length
        else:
            others.append([start, start + length])
    for number in sorted(inside):
        yield from _of_passage(passages[number]["text"], passages[number]["tokens"], passages[number]["line"])
    line, since = 1, 0
    for start, end in others:
        line, since = line + decode(load_tokenizer(), tokens[since:start]).count("\n"), start
        yield from _of_passage(decode(load_tokenizer(), tokens[start:end]), end - start, line)


def _of_passage(text: str, tokens: int, first: int) -> list[tuple[int, str]]:
    """Without a first or last line that it only touches."""
    lines, edges = list(_numbered(text, first)), (first, first + text.count("\n"))
    least = _GUESSED_TOKENS * len(text) / tokens
    return [(line, part) for line, part in lines if line not in edges or len(part) >= least] or lines


def _numbered(text: str, first: int) -> Iterator[tuple[int, str]]:
    return ((line, part) for line, part in enumerate(text.split("\n"), first) if part.strip())
