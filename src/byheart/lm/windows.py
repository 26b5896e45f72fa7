"""Which windows of a corpus are tested. A window is a prompt and the continuation after it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart.data.tokens.store import StoredCorpus
from byheart.errors import InputError, field_name
from byheart.lm.prompts import branch_starts
from byheart.lm.settings import AuditSettings
from byheart.stats import draw

Integers = NDArray[np.int64]


class Places(NamedTuple):
    documents: Integers
    offsets: Integers  # of the prompt's first token, in its document
    positions: Integers  # of the same token, in the whole corpus


class Windows:
    """The windows to test, numbered in order of document and offset. The documents `left_out` have none."""

    def __init__(self, corpus: StoredCorpus, settings: AuditSettings, left_out: frozenset[int] = frozenset()) -> None:
        self.corpus, self._settings, self._left_out = corpus, settings, left_out
        self.prompt_tokens, self.continuation_tokens = settings.prompt_tokens, settings.continuation_tokens
        self.length = self.prompt_tokens + self.continuation_tokens
        self._stride = settings.stride_tokens
        self._documents, floors, starts, ends = _trained_spans(corpus)
        # Window n of a document starts at n * stride. It counts if its continuation lies in one trained span, and
        # its prompt in the same branch.
        self._lowest = -(-np.maximum(starts - self.prompt_tokens, floors) // self._stride)
        counts = np.maximum((ends - self.length) // self._stride + 1 - self._lowest, 0)
        counts[np.isin(self._documents, list(left_out))] = 0
        self.testable_documents = int(np.count_nonzero(np.diff(self._documents[counts > 0], prepend=-1)))
        self.trained_documents = int(np.count_nonzero(np.diff(self._documents, prepend=-1)))
        self.left_out_documents = int(np.isin(list(left_out), self._documents).sum())  # of those
        self._firsts = np.concatenate([[0], np.cumsum(counts)])
        self.possible = int(self._firsts[-1])
        self._drawn = None
        if settings.sample is not None and settings.sample < self.possible:
            self._drawn = draw(self.possible, settings.sample, settings.seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self.corpus, self._settings, self._left_out)

    @property
    def key(self) -> list[Any]:
        """All that decides which tokens each window has."""
        drawn = None if self._drawn is None else (self._settings.sample, self._settings.seed)
        shape = self.prompt_tokens, self.continuation_tokens, self._stride
        return [self.corpus.key, shape, self.possible, drawn, sorted(self._left_out)]

    def documents_with_loss(self) -> Integers:
        return np.unique(self._documents)

    def tested_documents(self) -> Integers:
        if self._drawn is None:
            return np.unique(self._documents[np.diff(self._firsts) > 0])
        return np.unique(self.places(range(len(self))).documents)

    def share_out_of_reach(self, reached: Integers) -> float:
        """The share of the trained tokens that lie in documents which have no window and are not among `reached`."""
        documents, _, starts, ends = _trained_spans(self.corpus)
        within = np.zeros(len(self.corpus.ends), bool)
        within[reached] = within[documents[np.diff(self._firsts) > 0]] = True
        tokens = np.where(np.isin(documents, list(self._left_out)), 0, ends - starts)
        return int(tokens[~within[documents]].sum()) / max(int(tokens.sum()), 1)

    def __len__(self) -> int:
        return self.possible if self._drawn is None else len(self._drawn)

    def places(self, numbers: range) -> Places:
        windows = np.arange(numbers.start, numbers.stop)
        if self._drawn is not None:
            windows = self._drawn[windows]
        spans = np.searchsorted(self._firsts, windows, side="right") - 1
        documents, offsets = (
            self._documents[spans],
            (windows - self._firsts[spans] + self._lowest[spans]) * self._stride,
        )
        return Places(documents, offsets, self.corpus.starts(documents) + offsets)

    def tokens(self, places: Places) -> Integers:
        """The ids of each window, as (windows, prompt + continuation)."""
        tokens = self.corpus.tokens[places.positions[:, None] + np.arange(self.length)].astype(np.int64)
        self.corpus.check_unchanged()
        return tokens


def _trained_spans(corpus: StoredCorpus) -> tuple[Integers, Integers | int, Integers, Integers]:
    """Each run of trained tokens, cut at branches: its document, its branch's start, and its own start and end."""
    cuts = branch_starts(corpus)
    if not len(corpus.untrained) and not len(cuts):
        documents = np.flatnonzero(lengths := corpus.lengths())
        return documents, 0, np.zeros_like(documents), lengths[documents]
    gaps = corpus.starts(corpus.untrained[:, 0])[:, None] + corpus.untrained[:, 1:]
    starts = np.sort(np.concatenate([corpus.ends - corpus.lengths(), gaps[:, 1], cuts]))
    ends = np.sort(np.concatenate([corpus.ends, gaps[:, 0], cuts]))
    starts, ends = starts[ends > starts], ends[ends > starts]
    documents = np.searchsorted(corpus.ends, starts, side="right")
    firsts, floors = corpus.starts(documents), np.concatenate([[0], cuts])[cuts.searchsorted(starts, "right")]
    return documents, np.maximum(floors - firsts, 0), starts - firsts, ends - firsts


def check_testable(windows: Windows, what: str) -> None:
    if len(windows):
        return
    corpus, lengths = windows.corpus, windows.corpus.lengths()
    field = next((source.field for source in corpus.sources if source.field), None)
    if not lengths.any():
        raise InputError(
            f"There is no window to test: {what} has {len(lengths):,} records and no text in them. "
            "Check the files, and --field."
        )
    if not windows.trained_documents or corpus.cut.get("answers"):
        cause = (
            "The length limit cuts off every answer: raise --max-length"
            if corpus.cut.get("documents")
            else "The loss mask covers them all: check the labels, or pass --train-on all"
        )
        raise InputError(f"None of the {len(lengths):,} records of {what} has a trained token to test. {cause}.")
    raise InputError(
        f"There is no window to test in {what}: a window needs {windows.length} tokens"
        f"{', the last of them trained on' if len(corpus.untrained) else ''}, and the longest of the "
        f"{len(lengths):,} documents has {lengths.max()}. Lower --prompt-tokens and --continuation-tokens"
        + (f", or pass --field if {field_name(field)} is not the text." if field else ".")
    )
