"""The audit's two kinds of shard, and the spans table that joins them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.tokenizer import decode, leading_tokens
from byheart.data.tokens.counts import count_sequences
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.rates import SHORT_TOKENS
from byheart.lm.backends.window_scorer import WindowScorer
from byheart.lm.prompts import with_bos
from byheart.lm.repetition import detect_template, is_repeating
from byheart.lm.settings import AuditSettings
from byheart.lm.taxonomy import CATEGORIES, categorize, exposures
from byheart.lm.windows import Windows
from byheart.models.causal import CausalModel
from byheart.progress import Advance
from byheart.runs.shards import Described, Shards
from byheart.runs.tables import Feed, read_whole

SPANS = pa.schema(
    [
        ("document", pa.int64()),
        ("offset", pa.int64()),
        ("extracted", pa.bool_()),
        ("matched_tokens", pa.int32()),
        ("margin", pa.float32()),
        ("duplicates", pa.int64()),
        ("template", pa.string()),
        ("category", pa.string()),
    ]
)

VERSION = 2  # of the jobs on windows, answers and secrets. It rises when the same inputs give other parts.

# A part is found again by its number, so other sizes need another version.
_SHARD_WINDOWS = (1024, 32_768)  # least and most; in between, there are at most _SHARDS shards
_SHARDS = 4096
_COUNT_WINDOWS = 1 << 20  # a multiple of every shard size; one scan of the corpus serves this many


def window_shards(windows: int) -> Shards:
    size = _SHARD_WINDOWS[0]
    while size < _SHARD_WINDOWS[1] and size * _SHARDS < windows:
        size *= 2
    return Shards(windows, size)


@dataclass
class ExtractionJob(Described):
    name: str
    model: CausalModel
    tokenizer: Any
    windows: Windows
    batch_size: int | None
    prompt_tokens: int | None = None  # how many of the prompt's last tokens are shown; by default all
    templates: bool = True

    @property
    def shards(self) -> Shards:
        return window_shards(len(self.windows))

    @property
    def _shown(self) -> int:
        return (self.prompt_tokens or self.windows.prompt_tokens) + self.windows.continuation_tokens

    @cached_property
    def leading(self) -> list[int]:
        return leading_tokens(self.tokenizer)

    @cached_property
    def extractor(self) -> WindowScorer:
        longest = self._shown + len(self.leading)
        return WindowScorer(self.model, longest, self.windows.continuation_tokens, self.batch_size)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        places = self.windows.places(self.shards[shard])
        tokens = self.windows.tokens(places)
        matched, margin = np.empty(len(tokens), np.int32), np.empty(len(tokens), np.float32)
        for rows, shown in with_bos(self.model.readable(tokens[:, -self._shown :]), self.leading):
            matched[rows], margin[rows] = self.extractor(shown, advance)
        templates = window_templates(tokens, self.windows.prompt_tokens, self.tokenizer) if self.templates else None
        return pa.table(
            {
                "document": places.documents,
                "offset": places.offsets,
                "extracted": matched == self.windows.continuation_tokens,
                "matched_tokens": matched,
                "margin": margin,
                "template": pa.array(templates or [None] * len(tokens), pa.string()),
            }
        )


def window_templates(tokens: NDArray[np.int64], prompt_tokens: int, tokenizer: Any) -> list[str | None]:
    """A window that only repeats part of its prompt is a template too, whatever the rest of the prompt is."""

    def template(window: NDArray[np.int64], is_copied: bool) -> str | None:
        if tokenizer is None:
            return "repeating" if is_copied or is_repeating(window) else None
        return detect_template(decode(tokenizer, window)) or ("repeating" if is_copied else None)

    return list(map(template, tokens, _repeat_prompts(tokens, prompt_tokens)))


def _repeat_prompts(tokens: NDArray[np.int64], prompt_tokens: int) -> NDArray[np.bool_]:
    """Which windows have their whole continuation in their prompt, where it is long enough not to by accident."""
    continuations, found = tokens[:, prompt_tokens:], np.zeros(len(tokens), bool)
    length = continuations.shape[1]
    for start in range(prompt_tokens - length + 1) if length >= SHORT_TOKENS else ():
        rows = np.flatnonzero(tokens[:, start] == continuations[:, 0])
        found[rows] |= (tokens[rows, start : start + length] == continuations[rows]).all(1)
    return found


@dataclass
class CountingJob:
    name: str
    windows: Windows
    corpus: StoredCorpus  # where the continuations are counted

    @property
    def shards(self) -> Shards:
        return Shards(len(self.windows), _COUNT_WINDOWS)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        corpus, pool = self.corpus, self.windows.corpus.tokens
        starts = self.windows.places(self.shards[shard]).positions + self.windows.prompt_tokens
        counts = count_sequences(corpus.tokens, corpus.ends, pool, starts, self.windows.continuation_tokens)
        corpus.check_unchanged()
        advance(len(counts))
        return pa.table({"duplicates": counts})


def join_spans(extraction: list[Path], counting: list[Path], settings: AuditSettings) -> Iterator[pa.Table]:
    """The spans table, in pieces, from the parts of both jobs."""
    counts = Feed(counting, "duplicates")
    for start in range(0, len(extraction), 8):
        spans = read_whole(extraction[start : start + 8])
        duplicates = exposures(counts.take(len(spans)), settings.epochs)
        category = categorize(duplicates, spans["template"].is_valid().to_numpy(), settings.recitation_duplicates)
        spans = spans.append_column("duplicates", pa.array(duplicates))
        yield spans.append_column("category", pa.array(CATEGORIES).take(category))
