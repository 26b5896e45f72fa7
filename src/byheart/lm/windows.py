"""Which windows of a corpus are tested. A window is a prompt and the continuation after it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart.data.store import StoredCorpus
from byheart.lm.settings import AuditSettings
from byheart.stats import draw

Integers = NDArray[np.int64]


class Places(NamedTuple):
    documents: Integers
    offsets: Integers  # of the prompt's first token, in its document
    positions: Integers  # of the same token, in the whole corpus


class Windows:
    """The windows to test, numbered in order of document and offset."""

    def __init__(self, corpus: StoredCorpus, settings: AuditSettings) -> None:
        self.corpus = corpus
        self.prompt_tokens, self.continuation_tokens = settings.prompt_tokens, settings.continuation_tokens
        self.length = self.prompt_tokens + self.continuation_tokens
        self._stride = settings.stride_tokens
        counts = np.maximum((corpus.lengths() - self.length) // self._stride + 1, 0)
        self._firsts = np.concatenate([[0], np.cumsum(counts)])
        self.possible = int(self._firsts[-1])
        self._drawn = None
        if settings.sample is not None and settings.sample < self.possible:
            self._drawn = draw(self.possible, settings.sample, settings.seed)

    def __len__(self) -> int:
        return self.possible if self._drawn is None else len(self._drawn)

    def places(self, numbers: range) -> Places:
        windows = np.arange(numbers.start, numbers.stop)
        if self._drawn is not None:
            windows = self._drawn[windows]
        documents = np.searchsorted(self._firsts, windows, side="right") - 1
        offsets = (windows - self._firsts[documents]) * self._stride
        return Places(documents, offsets, self.corpus.starts(documents) + offsets)

    def tokens(self, places: Places) -> Integers:
        """The ids of each window, as (windows, prompt + continuation)."""
        return self.corpus.tokens[places.positions[:, None] + np.arange(self.length)].astype(np.int64)
