"""The tokens that a model is shown before a window, an answer or a secret."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokens.store import StoredCorpus

Ids = NDArray[np.int64]

_PHRASE_TOKENS = 6


class Prompts:
    """What precedes a place in a document. In a branch, that is the text up to its fork and then the branch itself.

    A record with answers begins as the trainer's did. Other text gets the `leading` tokens, such as a BOS.
    """

    def __init__(self, corpus: StoredCorpus, leading: Sequence[int]) -> None:
        self.corpus, self.leading = corpus, list(leading)
        self._records = set(corpus.answers()[0].tolist())
        self._branches, self._branch_starts = corpus.marks["branches"], branch_starts(corpus)

    def is_record(self, document: int) -> bool:
        return document in self._records

    def depth(self, document: int, offset: int) -> int:
        """How many tokens lead up to this place."""
        fork, start = self._branch(document, offset)
        return fork + offset - start

    def origin(self, document: int, offset: int, prompt_tokens: int) -> tuple[int, int, int]:
        """Equal for prompts of which one is the beginning of the other, so that one pass serves both."""
        fork, start = self._branch(document, offset)
        return document, start, fork + offset - start - prompt_tokens

    def tokens(self, document: int, offset: int, prompt_tokens: int, more_tokens: int = 0) -> Ids:
        """The `prompt_tokens` that lead up to this place, and `more_tokens` from it on."""
        (fork, start), first, stored = self._branch(document, offset), self._first(document), self.corpus.tokens
        own = min(prompt_tokens, offset - start)
        shared = stored[first + fork - (prompt_tokens - own) : first + fork]
        return np.concatenate([shared, stored[first + offset - own : first + offset + more_tokens]]).astype(np.int64)

    def shown(self, document: int, offset: int, prompt_tokens: int, more_tokens: int = 0) -> Ids:
        """The same as the model sees them."""
        ids = self.tokens(document, offset, prompt_tokens, more_tokens)
        if self.is_record(document) and prompt_tokens == self.depth(document, offset):
            return ids
        return next(with_bos(ids[None], self.leading))[1][0]

    def _first(self, document: int) -> int:
        return int(self.corpus.ends[document - 1]) if document else 0

    def _branch(self, document: int, offset: int) -> tuple[int, int]:
        """The fork and the start of the branch that holds this place. Both are 0 before the first branch."""
        number = int(self._branch_starts.searchsorted(self._first(document) + offset, "right")) - 1
        if number < 0 or self._branches[number, 0] != document:
            return 0, 0
        return int(self._branches[number, 1]), int(self._branches[number, 2])


def branch_starts(corpus: StoredCorpus) -> Ids:
    """Where each branch starts in the whole corpus, in order."""
    branches = corpus.marks["branches"]
    return corpus.starts(branches[:, 0]) + branches[:, 2]


def only_copies(ids: Ids, tokens: int, length: int) -> bool:
    """Whether the last `tokens` of `ids` hardly do more than repeat what stands before them.

    That is so if under a quarter of them, and fewer than `length`, lie in no phrase that was there already.
    """
    size, first = min(_PHRASE_TOKENS, tokens), len(ids) - tokens
    data, is_new = ids.astype(np.int64).tobytes(), np.ones(len(ids), bool)
    earliest = dict[bytes, int]()
    for start in range(len(ids) - size + 1):
        if earliest.setdefault(data[8 * start : 8 * (start + size)], start) < start:
            is_new[start : start + size] = False
    return bool(is_new[first:].sum() < min(tokens / 4, length))


def with_bos(tokens: Ids, leading: Sequence[int]) -> Iterator[tuple[NDArray[np.bool_], Ids]]:
    """Rows as the model sees them, in groups of one length. Leading tokens that are there are not doubled."""
    whole = np.zeros(len(tokens), bool)
    if tokens.shape[1] >= len(leading):
        whole = (tokens[:, : len(leading)] == np.array(leading, np.int64)).all(1)
    if whole.any():
        yield whole, tokens[whole]
    if not whole.all():
        yield ~whole, np.hstack([np.tile(leading, (int((~whole).sum()), 1)), tokens[~whole]])
