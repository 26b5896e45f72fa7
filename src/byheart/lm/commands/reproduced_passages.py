"""The passages that training added, in pieces, since another record may hold only a part of one."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from byheart.data.marks import runs_of
from byheart.data.tokens.counts import count_sequences
from byheart.data.tokens.mapped_array import Array
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.common.targets import Row
from byheart.runs.run import Run
from byheart.runs.tables import table_pieces
from byheart.stats import tokens_within


class Pieces(NamedTuple):
    """Token sequences of one length."""

    starts: Array  # counted from the start of the corpus
    length: int
    prompt_tokens: int  # before each, which no test asked for, though they are likely part of the passage
    passages: dict[int, list[Row]]  # by document and in order, with their `start`, `tokens`, `line` and `text`


def pieces_of(run: Run, corpus: StoredCorpus, findings: list[Row]) -> list[Pieces]:
    """The windows, and the passages among the `findings` that other tests found."""
    settings, (added, excused) = run.manifest["settings"], _windows(run, corpus)
    length, prompt_tokens, pieces = settings["continuation_tokens"], settings["prompt_tokens"], []
    if len(added):
        passages = defaultdict[int, list[Row]](list)
        for row in run.table("passages").to_pylist():
            passages[row["document"]].append(row | {"start": row["offset"] + prompt_tokens})
        pieces.append(Pieces(added, length, prompt_tokens, passages))
    by_length = defaultdict[int, list[Row]](list)
    for row in sorted(findings, key=lambda row: (row["document"], row["offset"])):
        if row["test"] != "windows":
            by_length[min(row["tokens"], length)].append(row)
    return pieces + [_of_runs(corpus, rows, size, excused, excused + length) for size, rows in by_length.items()]


def _windows(run: Run, corpus: StoredCorpus) -> tuple[Array, Array]:
    """Where the reproduced continuations start: those that training added, and templates, copies and the base's."""
    added, excused = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for piece in table_pieces(run, "spans") if run.summary["windows"]["extracted"] else ():
        spans = piece.filter(piece["extracted"])
        starts = corpus.starts(spans["document"].to_numpy()) + spans["offset"].to_numpy()
        starts += run.manifest["settings"]["prompt_tokens"]
        is_excused = pc.equal(spans["category"], "reconstruction").to_numpy()
        for name in {"copied", "extracted_by_base"}.intersection(spans.column_names):
            is_excused = is_excused | spans[name].to_numpy()
        added.append(starts[~is_excused])
        excused.append(starts[is_excused])
    return np.concatenate(added), np.concatenate(excused)


def _of_runs(corpus: StoredCorpus, findings: list[Row], length: int, lows: Array, highs: Array) -> Pieces:
    """Without the pieces that lie mostly in the windows from `lows` to `highs`, unless a run has no others."""
    firsts = corpus.starts(np.array([row["document"] for row in findings])) + [row["offset"] for row in findings]
    sizes = np.array([row["tokens"] for row in findings]) - length + 1
    every = np.concatenate([first + np.arange(size) for first, size in zip(firsts, sizes, strict=True)])
    is_shared = count_sequences(corpus.tokens, corpus.ends, corpus.tokens, every, length) > 1
    is_added = 2 * tokens_within(every, every + length, lows, highs) <= length
    starts, passages = [], defaultdict[int, list[Row]](list)
    for row, first, end, size in zip(findings, firsts, sizes.cumsum(), sizes, strict=True):
        offsets = np.array(list(_cut(is_shared[end - size : end], length)))
        kept = is_added[end - size + offsets]
        if kept.all() or not kept.any():
            starts.append(first + offsets)
            line = int(row["places"][0].rpartition(" ")[2])
            passages[row["document"]].append(row | {"start": row["offset"], "line": line})
        else:
            starts.append(first + offsets[kept])
    return Pieces(np.concatenate(starts), length, 0, passages)


def _cut(is_shared: Array, length: int) -> Iterator[int]:
    """Where a run's pieces start. `is_shared` says for each start whether the corpus has that piece twice.

    A run mostly goes on for a few guessed tokens past a text that records share. Those are not the record's own text.
    """
    stretches, is_own = runs_of(is_shared), np.ones(len(is_shared) + length - 1, bool)
    for first, end in stretches:
        is_own[first : end + length - 1] = False
    for first, end in runs_of(~is_shared):
        if 2 * is_own[first : end + length - 1].sum() >= length:
            stretches.append((first, end))
    for first, end in stretches:
        yield from range(first, end - 1, length)
        yield end - 1
