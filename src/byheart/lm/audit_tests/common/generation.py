"""The model's own greedy replies to the prompts of some answers, and the secrets that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.tokenizer import decode
from byheart.lm.audit_tests.common.spans import SpanJob
from byheart.lm.audit_tests.protocol import Audit, Split
from byheart.lm.pii import Values, holds
from byheart.models.language_model import Ids, LanguageModel
from byheart.progress import Advance
from byheart.runs.shards import Shards
from byheart.runs.tables import read_whole

_SHARD_REPLIES = 128
_SPARE_TOKENS = 32  # that a reply may run past the true answer's length


@dataclass
class ReplyJob(SpanJob):
    kind, title = "replies", "Generating replies"

    model: LanguageModel

    @property
    def shards(self) -> Shards:
        return Shards(len(self.spans), _SHARD_REPLIES)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        asked = [
            (self.split.prompts.shown(row["document"], row["offset"], row["prompt_tokens"]).tobytes(), row["tokens"])
            for row in self.rows(shard)
        ]
        distinct = list(dict.fromkeys(asked))
        prompts, lengths = [np.frombuffer(each, np.int64) for each, _ in distinct], [each for _, each in distinct]
        replies = dict(zip(distinct, generate_replies(self.model, self.split.tokenizer, prompts, lengths), strict=True))
        advance(len(asked))
        return pa.table({"reply": pa.array([replies[each] for each in asked], pa.string())})


def generate_replies(model: LanguageModel, tokenizer: Any, prompts: list[Ids], lengths: Sequence[int]) -> list[str]:
    """Each ends at an end token, a little past the length of its true answer, or where the context is full."""
    stops = sorted({*model.info.stop_tokens, tokenizer.eos_token_id} - {None})
    return [
        decode(tokenizer, ids) for ids in model.generate(prompts, [each + _SPARE_TOKENS for each in lengths], stops)
    ]


def replies_of(audit: Audit, job: ReplyJob) -> pa.Table:
    """Its spans, each with its `reply`."""
    parts = audit.parts(job)
    return job.spans.append_column("reply", read_whole(parts)["reply"] if parts else pa.array([], pa.string()))


def values_given(split: Split, replies: pa.Table, values: list[str]) -> Iterator[list[str]]:
    """For each reply to a prompt of `split`, the `values` that the reply holds and its prompt does not."""
    sought = Values(values)
    for row in replies.to_pylist():
        if found := sought.held_by(row["reply"]):
            prompt = decode(split.tokenizer, split.prompts.tokens(row["document"], row["offset"], row["prompt_tokens"]))
            found = [value for value in found if not holds(prompt, value)]
        yield found
