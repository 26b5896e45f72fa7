"""Tokenizing one text of any length. A tokenizer takes over 100 bytes a character, so a long text is split."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart.data.marks import Span
from byheart.data.tokenizer import ENCODE_OPTIONS

PIECE_CHARACTERS = 200_000
_OVERLAP = 4000  # characters; near a piece's edges the tokens may differ from those of the whole


class Encoded(NamedTuple):
    ids: NDArray[Any]
    starts: NDArray[Any]  # of each token, in characters; non-decreasing
    ends: NDArray[Any]

    def tokens(self, span: Span) -> Span:
        """Every token that holds part of the span."""
        first = int(np.searchsorted(self.ends, self.ends.dtype.type(span[0]), "right"))
        if span[1] <= span[0]:
            return first, first
        return first, max(first, int(np.searchsorted(self.starts, self.starts.dtype.type(span[1]), "left")))


def encode_with_offsets(tokenizer: Any, text: str) -> Encoded:
    ids, starts, ends = np.concatenate(list(_pieces(tokenizer, text)), axis=1)
    return Encoded(ids, np.maximum.accumulate(starts), np.maximum.accumulate(ends))


def encode_long(tokenizer: Any, text: str) -> NDArray[Any]:
    return np.concatenate([piece[0].copy() for piece in _pieces(tokenizer, text)])


def _pieces(tokenizer: Any, text: str) -> Iterator[NDArray[np.int32]]:
    """Rows of ids, starts and ends. Pieces overlap, and are joined at a token boundary that both share."""
    end = PIECE_CHARACTERS
    piece = _encoded(tokenizer, text, 0, end)
    while end < len(text):
        # Start at a token boundary, so that a long run of one character is tokenized the same way.
        at = int(np.searchsorted(piece[1], end - _OVERLAP))
        start = int(piece[1, at]) if at < piece.shape[1] else end - _OVERLAP
        following = _encoded(tokenizer, text, start, start + PIECE_CHARACTERS)
        shared = np.intersect1d(piece[1, at:], following[1])
        join = shared[len(shared) // 2] if len(shared) else start
        yield piece[:, : np.searchsorted(piece[1], join)]
        piece, end = following[:, np.searchsorted(following[1], join) :], start + PIECE_CHARACTERS
    yield piece


def _encoded(tokenizer: Any, text: str, start: int, end: int) -> NDArray[np.int32]:
    found = tokenizer(text[start:end], return_offsets_mapping=True, **ENCODE_OPTIONS)
    offsets = np.array(found["offset_mapping"], np.int32).reshape(-1, 2).T + np.int32(start)
    return np.vstack([np.array(found["input_ids"], np.int32), offsets])
