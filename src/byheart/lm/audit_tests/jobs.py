"""The shards that test answers and secrets, that let the model answer freely, and that give windows their chances."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.tokenizer import decode, leading_tokens
from byheart.data.tokens.counts import count_sequences
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.windows import window_shards
from byheart.lm.backends.sampling import Sampling
from byheart.lm.backends.span_scorer import Array, SpanScorer, Stretch
from byheart.lm.prompts import Prompts, with_bos
from byheart.lm.windows import Windows
from byheart.models.batching import by_length
from byheart.models.causal import CausalModel
from byheart.models.logits import greedy
from byheart.models.memory import Halving
from byheart.progress import Advance
from byheart.runs.shards import Described, Shards
from byheart.runs.tables import read_whole

_COUNTED_TOKENS = 128  # a longer answer's copies are those of its beginning
_SHARD_TARGETS = 512
_SHARD_REPLIES = 128
_SPARE_TOKENS = 32  # that a free reply may run past the true answer's length
_REPLY_BATCH_TOKENS = 4096


@dataclass
class ModelJob(Described):
    name: str
    model: CausalModel
    tokenizer: Any
    batch_size: int | None


@dataclass
class TargetJob(ModelJob):
    """Targets whose prompts begin at the same token share one pass."""

    corpus: StoredCorpus
    targets: pa.Table
    sampling: Sampling | None = None
    prompt_tokens: int | None = None  # the most that are shown

    @property
    def shards(self) -> Shards:
        return Shards(len(self.targets), _SHARD_TARGETS)

    @cached_property
    def _tools(self) -> tuple[SpanScorer, Prompts]:
        return SpanScorer(self.model, self.sampling, self.batch_size), Prompts(
            self.corpus, leading_tokens(self.tokenizer)
        )

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        scorer, prompts = self._tools
        rows = self.targets.slice(self.shards[shard].start, len(self.shards[shard])).to_pylist()
        for row in rows:
            row["prompt_tokens"] = min(row["prompt_tokens"], self.prompt_tokens or row["prompt_tokens"])
        origins = [prompts.origin(row["document"], row["offset"], row["prompt_tokens"]) for row in rows]
        furthest: dict[Any, dict[str, int]] = {}
        for origin, row in zip(origins, rows, strict=True):
            furthest[origin] = max(furthest.get(origin, row), row, key=_end)
        sequences = [
            prompts.shown(row["document"], row["offset"], row["prompt_tokens"], row["tokens"])
            for row in furthest.values()
        ]
        numbers, stretches = {origin: at for at, origin in enumerate(furthest)}, []
        for origin, row in zip(origins, rows, strict=True):
            start = len(sequences[numbers[origin]]) - (_end(furthest[origin]) - row["offset"])
            stretches.append(Stretch(numbers[origin], start, start + row["tokens"]))
        table = pa.table(scorer(sequences, stretches))
        advance(len(rows))
        return table


def _end(target: dict[str, int]) -> int:
    return target["offset"] + target["tokens"]


@dataclass
class ReplyJob(ModelJob):
    """The model's own greedy reply to the prompts of some answers."""

    corpus: StoredCorpus
    answers: pa.Table

    @property
    def shards(self) -> Shards:
        return Shards(len(self.answers), _SHARD_REPLIES)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.corpus, leading_tokens(self.tokenizer))

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        rows = self.answers.slice(self.shards[shard].start, len(self.shards[shard])).to_pylist()
        asked = [
            (self._prompts.shown(row["document"], row["offset"], row["prompt_tokens"]).tobytes(), row["tokens"])
            for row in rows
        ]
        distinct, replies = list(dict.fromkeys(asked)), dict[Any, str]()
        prompts, halving = [np.frombuffer(prompt, np.int64) for prompt, _ in distinct], Halving()
        lengths = np.array([len(prompt) + tokens for prompt, (_, tokens) in zip(prompts, distinct, strict=True)])

        def reply(batch: Array) -> None:
            some = [distinct[each] for each in batch]
            texts = free_replies(
                self.model, self.tokenizer, [prompts[each] for each in batch], [tokens for _, tokens in some]
            )
            replies.update(zip(some, texts, strict=True))

        for batch in by_length(lengths, _REPLY_BATCH_TOKENS, self.batch_size):
            halving(batch, reply, lengths[batch[0]])
        advance(len(rows))
        return pa.table({"reply": pa.array([replies[each] for each in asked], pa.string())})


def free_replies(model: CausalModel, tokenizer: Any, prompts: list[Array], answer_tokens: list[int]) -> list[str]:
    """Each ends at an end token, a little past its true answer's length, or where the context is full."""
    saved: Any = getattr(getattr(model.module, "generation_config", None), "eos_token_id", None)
    stops = {*np.ravel(saved).tolist(), tokenizer.eos_token_id} - {None}
    room = np.array([(model.context_tokens or 1 << 30) - len(prompt) for prompt in prompts])
    counts = np.minimum(np.add(answer_tokens, _SPARE_TOKENS), room)
    replies, waiting = [""] * len(prompts), np.arange(len(prompts))
    while len(waiting):  # a batch runs as far as its longest reply, so it takes the prompts with room for that
        longest = int(counts[waiting].max())
        batch, waiting = waiting[room[waiting] >= longest], waiting[room[waiting] < longest]
        made = greedy(model, [model.readable(prompts[each]) for each in batch], longest, sorted(stops))
        for number, row in zip(batch, made, strict=True):
            ids = row[: counts[number]]
            replies[number] = decode(tokenizer, ids[np.isin(ids, list(stops)).cumsum() == 0])
    return replies


@dataclass
class ChanceJob(ModelJob):
    windows: Windows
    sampling: Sampling

    @property
    def shards(self) -> Shards:
        return window_shards(len(self.windows))

    @cached_property
    def _scorer(self) -> SpanScorer:
        return SpanScorer(self.model, self.sampling, self.batch_size)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        tokens, count = self.windows.tokens(self.windows.places(self.shards[shard])), self.windows.continuation_tokens
        chances = np.empty(len(tokens))
        for rows, shown in with_bos(tokens, leading_tokens(self.tokenizer)):
            stretches = [Stretch(number, shown.shape[1] - count, shown.shape[1]) for number in range(len(shown))]
            chances[rows] = self._scorer(list(shown), stretches, greedy=False)["log_probability"]
        advance(len(tokens))
        return pa.table({"log_probability": chances})


@dataclass
class CopiesJob:
    """Counts the targets' tokens in the `training` corpus. A shard is one scan, for the targets of one length."""

    name: str
    corpus: StoredCorpus
    targets: pa.Table
    training: StoredCorpus

    @cached_property
    def _lengths(self) -> Array:
        return self.targets["tokens"].to_numpy().clip(max=_COUNTED_TOKENS)

    @property
    def shards(self) -> Shards:
        return Shards(len(np.unique(self._lengths)), 1)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        length, corpus, training = int(np.unique(self._lengths)[shard]), self.corpus, self.training
        rows = self.targets.filter(self._lengths == length)
        starts = corpus.starts(rows["document"].to_numpy()) + rows["offset"].to_numpy()
        counts = count_sequences(training.tokens, training.ends, corpus.tokens, starts, length)
        training.check_unchanged()
        advance(1)
        return pa.table({"duplicates": [counts]})

    def joined(self, parts: list[Path]) -> Array:
        """In the order of the targets."""
        counts = np.empty(len(self.targets), np.int64)
        counts[np.argsort(self._lengths, kind="stable")] = read_whole(parts)["duplicates"].combine_chunks().flatten()
        return counts
