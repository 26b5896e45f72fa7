"""Documents that are exact copies of each other. For a confidence interval, their windows are one group."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.tokens.store import StoredCorpus

Integers = NDArray[np.int64]

_PROBES = 8  # tokens of each document, which tell most of them apart
_PROBE_FACTOR = 1_000_003
_HASHED_TOKENS = 1 << 16  # documents of one length that agree this far count as copies
_HELD_WINDOWS = 1 << 21


class Copies:
    """Among some `documents`, which are in order and not empty, those with a copy and the first copy of each."""

    def __init__(self, corpus: StoredCorpus, documents: Integers) -> None:
        starts, ends = corpus.starts(documents), corpus.ends[documents]
        sketches = ends - starts
        for probe in range(_PROBES):
            tokens = corpus.tokens[ends - 1 - (ends - starts - 1) * probe // _PROBES]
            sketches = sketches * _PROBE_FACTOR + tokens.astype(np.int64)
        alike, first_of = np.flatnonzero(_is_repeated(sketches)), dict[tuple[int, bytes], int]()
        firsts = np.empty(len(alike), np.int64)
        for number, row in enumerate(alike):
            tokens = corpus.tokens[starts[row] : min(ends[row], starts[row] + _HASHED_TOKENS)]
            key = int(sketches[row]), hashlib.blake2b(tokens.tobytes(), digest_size=16).digest()
            firsts[number] = first_of.setdefault(key, documents[row])
        kept = _is_repeated(firsts)
        self._documents, self._firsts = documents[alike[kept]], firsts[kept]

    def first(self, documents: Integers) -> Integers:
        """The first copy of each, which is mostly itself."""
        rows, firsts = self._have_copies(documents), documents.copy()
        firsts[rows] = self._firsts[self._documents.searchsorted(documents[rows])]
        return firsts

    def _have_copies(self, documents: Integers) -> NDArray[np.bool_]:
        return self._documents.searchsorted(documents, "right") > self._documents.searchsorted(documents)

    def grouped(self, pieces: Callable[[], Iterable[pa.Table]]) -> Iterator[pa.Table]:
        """The same windows with a `group`, each group's in a row. Those of copies come last, in bounded rounds."""
        waiting = 0
        for piece in pieces():
            later = self._have_copies(piece["document"].to_numpy())
            waiting += int(later.sum())
            yield piece.append_column("group", piece["document"]).filter(~later)
        rounds = -(-waiting // _HELD_WINDOWS)
        for number in range(rounds):
            held = []
            for piece in pieces():
                groups = self.first(documents := piece["document"].to_numpy())
                rows = self._have_copies(documents) & (self._documents.searchsorted(groups) % rounds == number)
                held.append(piece.append_column("group", pa.array(groups)).filter(rows))
            yield pa.concat_tables(held).sort_by("group")


def _is_repeated(values: Integers) -> NDArray[np.bool_]:
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[numbers] > 1
