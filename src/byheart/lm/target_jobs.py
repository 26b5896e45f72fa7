"""The shards that test answers and secrets, that let the model answer freely, and that give windows their chances."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.scan import count_sequences
from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import decode, leading_token
from byheart.lm.jobs import window_shards, with_bos
from byheart.lm.sampling import Sampling
from byheart.lm.scoring import Array, Scorer, Stretch
from byheart.lm.windows import Windows
from byheart.nets.batching import by_length
from byheart.nets.causal import CausalModel
from byheart.nets.forcing import greedy
from byheart.nets.memory import Halving
from byheart.progress import Advance
from byheart.runs.shards import Described, Shards
from byheart.runs.tables import read_whole

_COUNTED_TOKENS = 128  # a longer answer's copies are those of its beginning
_SHARD_TARGETS = 512
_SHARD_REPLIES = 128
_SPARE_TOKENS = 32  # that a free reply may run past the true answer's length
_REPLY_BATCH_TOKENS = 4096


class Prompts:
    """The tokens that a model is shown. A record with answers begins as the trainer's did; other text gets a BOS."""

    def __init__(self, corpus: StoredCorpus, tokenizer: Any) -> None:
        self._corpus, self._bos, self._records = corpus, leading_token(tokenizer), set(corpus.answers()[0].tolist())

    def shown(self, document: int, first: int, end: int) -> Array:
        ids = self._corpus.document(document)[first:end].astype(np.int64)
        if self._bos is None or (first == 0 and document in self._records) or (len(ids) and ids[0] == self._bos):
            return ids
        return np.insert(ids, 0, self._bos)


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
    def _tools(self) -> tuple[Scorer, Prompts]:
        return Scorer(self.model, self.sampling, self.batch_size), Prompts(self.corpus, self.tokenizer)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        scorer, prompts = self._tools
        rows = self.targets.slice(self.shards[shard].start, len(self.shards[shard])).to_pylist()
        keys = [
            (row["document"], row["offset"] - min(row["prompt_tokens"], self.prompt_tokens or row["offset"]))
            for row in rows
        ]
        ends: dict[tuple[int, int], int] = {}
        for key, row in zip(keys, rows, strict=True):
            ends[key] = max(ends.get(key, 0), row["offset"] + row["tokens"])
        sequences, numbers, stretches = (
            [prompts.shown(*key, end) for key, end in ends.items()],
            {key: at for at, key in enumerate(ends)},
            [],
        )
        for key, row in zip(keys, rows, strict=True):
            start = len(sequences[numbers[key]]) - (ends[key] - row["offset"])
            stretches.append(Stretch(numbers[key], start, start + row["tokens"]))
        table = pa.table(scorer(sequences, stretches))
        advance(len(rows))
        return table


@dataclass
class ReplyJob(ModelJob):
    """The model's own greedy reply to the prompts of some answers."""

    corpus: StoredCorpus
    answers: pa.Table

    @property
    def shards(self) -> Shards:
        return Shards(len(self.answers), _SHARD_REPLIES)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        rows = self.answers.slice(self.shards[shard].start, len(self.shards[shard])).to_pylist()
        shown = Prompts(self.corpus, self.tokenizer).shown
        asked = [
            (tuple(shown(row["document"], row["offset"] - row["prompt_tokens"], row["offset"])), row["tokens"])
            for row in rows
        ]
        distinct, replies = list(dict.fromkeys(asked)), dict[Any, str]()
        lengths, halving = np.array([len(prompt) + tokens for prompt, tokens in distinct]), Halving()

        def reply(batch: Array) -> None:
            some = [distinct[each] for each in batch]
            texts = free_replies(
                self.model, self.tokenizer, [np.array(prompt) for prompt, _ in some], [tokens for _, tokens in some]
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
    room = [(model.context_tokens or 1 << 30) - len(prompt) for prompt in prompts]
    counts = np.minimum(np.add(answer_tokens, _SPARE_TOKENS), room)
    if counts.max() > min(room):  # a batch runs as far as its longest, which some prompt has no room for
        return [
            free_replies(model, tokenizer, [each], [count])[0]
            for each, count in zip(prompts, answer_tokens, strict=True)
        ]
    made = greedy(model, [model.readable(each) for each in prompts], int(counts.max()), sorted(stops))
    kept = [
        row[:count][np.isin(row[:count], list(stops)).cumsum() == 0] for row, count in zip(made, counts, strict=True)
    ]
    return [decode(tokenizer, each) for each in kept]


@dataclass
class ChanceJob(ModelJob):
    windows: Windows
    sampling: Sampling

    @property
    def shards(self) -> Shards:
        return window_shards(len(self.windows))

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model, self.sampling, self.batch_size)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        tokens, count = self.windows.tokens(self.windows.places(self.shards[shard])), self.windows.continuation_tokens
        chances = np.empty(len(tokens))
        for rows, shown in with_bos(tokens, leading_token(self.tokenizer)):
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
