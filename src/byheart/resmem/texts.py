"""Reading documents through a language model: each position's state, with the token that came next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from byheart.nets.batching import by_length, padded
from byheart.nets.causal import CausalModel
from byheart.nets.head import read_states
from byheart.resmem.formulas import Array

_BATCH_TOKENS = 2048


class Positions(NamedTuple):
    states: Tensor
    labels: Array  # the next tokens
    documents: Array
    offsets: Array  # of those tokens, in their documents


class Texts:
    """Documents, cut into pieces that fit the context. Every token that has one before it is predicted once."""

    def __init__(self, documents: Sequence[Array], bos: int | None, context_tokens: int) -> None:
        self._documents, self._bos = documents, bos
        step, pieces = context_tokens - (bos is not None), []
        for number, document in enumerate(documents):
            # After a BOS of ours even the first token has something to be predicted from.
            first = 0 if bos is not None and len(document) and document[0] != bos else 1
            pieces += [(number, at, min(at + step, len(document))) for at in range(first, len(document), step)]
        self._pieces = np.array(pieces, np.int64).reshape(-1, 3)
        self._lengths = self._pieces[:, 2] - self._pieces[:, 1]

    def __len__(self) -> int:
        return int(self._lengths.sum())

    def thin(self, tokens: int) -> None:
        """Keep only pieces drawn at random that hold about this many tokens."""
        order = np.random.default_rng(0).permutation(len(self._pieces))
        kept = np.sort(order[: np.searchsorted(self._lengths[order].cumsum(), tokens) + 1])
        self._pieces, self._lengths = self._pieces[kept], self._lengths[kept]

    def read(self, model: CausalModel) -> Iterator[Positions]:
        for batch in by_length(self._lengths, _BATCH_TOKENS):
            pieces = self._pieces[batch]
            shown = [self._shown(*piece) for piece in pieces]
            states, _ = read_states(model, *padded(shown))
            wanted = [
                row[len(each) - count : len(each)]
                for row, each, count in zip(states, shown, self._lengths[batch], strict=True)
            ]
            yield Positions(
                torch.cat(wanted),
                np.concatenate([self._documents[number][start:end] for number, start, end in pieces]).astype(np.int64),
                pieces[:, 0].repeat(self._lengths[batch]),
                np.concatenate([np.arange(start, end) for _, start, end in pieces]),
            )

    def _shown(self, number: int, start: int, end: int) -> Array:
        return with_bos(self._documents[number][max(start - 1, 0) : end - 1], self._bos)


def with_bos(tokens: Array, bos: int | None) -> Array:
    tokens = tokens.astype(np.int64)
    return tokens if bos is None or (len(tokens) and tokens[0] == bos) else np.insert(tokens, 0, bos)
