"""What is tested besides windows: each answer after its own prompt, and each secret after the text before it."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import decode, leading_token
from byheart.lm.patterns import Rule, find_secrets, holds
from byheart.progress import Advance
from byheart.runs.folder import preparing
from byheart.runs.shards import Described, Shards, run_job
from byheart.runs.tables import read_pieces
from byheart.stats import draw

ANSWER = "answer"
TARGETS = pa.schema(
    [
        *((name, pa.int64()) for name in ("document", "offset", "tokens", "prompt_tokens")),
        ("kind", pa.string()),
        ("value", pa.string()),
        ("copied", pa.bool_()),
    ]
)

_FOUND = pa.struct(
    [
        *((name, pa.int64()) for name in ("document", "start", "end")),
        *((name, pa.string()) for name in ("kind", "value")),
    ]
)
_BLOCK_TOKENS = 2048  # of a long document, read as text at once
_MARGIN_TOKENS = 256  # on each side, so that a block's edge cuts no secret
_SHARD_BLOCKS = 2048
_SECRET_PROMPT_TOKENS = 256  # in a plain document a secret is shown this many tokens, up to twice as many


@dataclass
class SecretsJob(Described):
    """Finds the secrets in each block. With `sample`, only in that many blocks."""

    corpus: StoredCorpus
    tokenizer: Any
    rules: list[Rule]
    sample: int | None = None
    seed: int = 0

    @property
    def name(self) -> str:
        """It runs before it is known that there is anything to test, so its parts must not commit the folder."""
        rules = [(rule.kind, rule.pattern.pattern) for rule in self.rules]
        return preparing("secrets", self.corpus.key, rules, self.sample, self.seed)

    @cached_property
    def _firsts(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(-(-self.corpus.lengths() // _BLOCK_TOKENS))])

    @property
    def possible(self) -> int:
        return int(self._firsts[-1])

    @cached_property
    def _blocks(self) -> Any:
        return range(self.possible) if self.sample is None else draw(self.possible, self.sample, self.seed)

    @property
    def shards(self) -> Shards:
        return Shards(len(self._blocks), _SHARD_BLOCKS)

    def __call__(self, shard: int, advance: Advance) -> pa.Table:
        found = [self._in_block(int(self._blocks[number])) for number in self.shards[shard]]
        advance(len(found))
        return pa.table({"secrets": pa.array(found, pa.list_(_FOUND))})

    def _in_block(self, block: int) -> list[dict[str, Any]]:
        document = int(np.searchsorted(self._firsts, block, "right")) - 1
        own = (block - int(self._firsts[document])) * _BLOCK_TOKENS
        first = max(0, own - _MARGIN_TOKENS)
        ids = self.corpus.document(document)[first : own + _BLOCK_TOKENS + _MARGIN_TOKENS]
        text, found = decode(self.tokenizer, ids), []

        def whole_characters(tokens: int) -> int:
            """How much of the text these first tokens spell out. They may end inside a character."""
            return len(decode(self.tokenizer, ids[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}"))

        for secret in find_secrets(text, self.rules):
            start = bisect.bisect_right(range(len(ids) + 1), secret.start, key=whole_characters) - 1
            end = (
                bisect.bisect_left(range(len(ids)), secret.end, start + 1, key=whole_characters)
                if start < len(ids)
                else start
            )
            while start and whole_characters(start - 1) == secret.start and not text[secret.start].isascii():
                start -= 1  # the earlier bytes of its first character
            if own <= first + start < own + _BLOCK_TOKENS and end > start:
                found.append(
                    {
                        "document": document,
                        "start": first + start,
                        "end": first + end,
                        "kind": secret.kind,
                        "value": text[secret.start : secret.end],
                    }
                )
        return found


def found_secrets(parts: list[Path]) -> list[dict[str, Any]]:
    return [
        row
        for part in parts
        for piece in read_pieces(part)
        for row in piece["secrets"].combine_chunks().flatten().to_pylist()
    ]


class Chosen(NamedTuple):
    targets: pa.Table  # the answers and secrets to test, in order of place
    prompts: pa.Table  # the answers whose prompts the model also replies to freely
    coverage: dict[str, Any]  # for answers and for secrets, how many were left out and why


def choose_targets(job: SecretsJob, folder: Path, context: int | None, replies: int, has_stake: bool) -> Chosen:
    """Replies are drawn only if there is a secret to give away: in this corpus, or elsewhere as `has_stake` says."""
    corpus, searched, bos = job.corpus, bool(job.rules) and job.tokenizer is not None, leading_token(job.tokenizer)
    documents, starts, ends = corpus.answers()
    answers = [
        {"document": int(d), "start": int(a), "end": int(b), "kind": ANSWER}
        for d, a, b in zip(documents, starts, ends, strict=True)
    ]
    secrets = found_secrets(run_job(job, folder, "Looking for secrets")) if searched else []
    records, rows, fit, coverage = set(documents.tolist()), {}, {}, {}

    def target(found: dict[str, Any]) -> dict[str, Any]:
        return _target(corpus, job.tokenizer, found, found["document"] in records, context)

    for name, candidates in {"answers": answers, "secrets": secrets}.items():
        reasons = [
            _untestable(corpus, each, bos is not None and each["document"] not in records) for each in candidates
        ]
        fit[name] = [each for each, reason in zip(candidates, reasons, strict=True) if not reason]
        drawn = [fit[name][at] for at in draw(len(fit[name]), job.sample or len(fit[name]), job.seed)]
        skipped = Counter(filter(None, reasons))
        skipped.update(not_sampled=len(fit[name]) - len(drawn), past_limit=corpus.cut.get(name, 0))
        rows[name] = list(map(target, drawn))
        coverage[name] = {
            "found": len(candidates) + skipped["past_limit"],
            "skipped": dict(+skipped),
            "shortened": sum(
                row["tokens"] < each["end"] - each["start"] for row, each in zip(rows[name], drawn, strict=True)
            ),
        }
    asked = _to_reply_to(fit["answers"], rows["secrets"], replies, job.seed) if rows["secrets"] or has_stake else []
    coverage["secrets"] |= {
        "blocks": job.possible,
        "blocks_searched": job.shards.items if searched else 0,
        "prompts": len(fit["answers"]),
        "replies": len(asked),
    }
    targets = pa.Table.from_pylist(rows["answers"] + rows["secrets"], TARGETS)
    prompts = pa.Table.from_pylist(list(map(target, asked)), TARGETS).drop_columns(["kind", "value", "copied"])
    return Chosen(targets.sort_by([("document", "ascending"), ("offset", "ascending")]), prompts, coverage)


def _to_reply_to(
    answers: list[dict[str, Any]], secrets: list[dict[str, Any]], others: int, seed: int
) -> list[dict[str, Any]]:
    """Every answer that holds a tested secret, and a sample of the others."""
    offsets = defaultdict[int, list[int]](list)
    for row in secrets:
        offsets[row["document"]] += [row["offset"]] * (not row["copied"])
    asked = np.array(
        [any(each["start"] <= at < each["end"] for at in offsets.get(each["document"], ())) for each in answers], bool
    )
    rest = np.flatnonzero(~asked)
    asked[rest[draw(len(rest), others, seed)]] = True
    return list(compress(answers, asked))


def _untestable(corpus: StoredCorpus, target: dict[str, Any], has_lead: bool) -> str | None:
    if target["end"] <= target["start"]:
        return "empty"
    if not corpus.is_trained(target["document"], target["start"], target["end"]):
        return "untrained"
    return None if target["start"] or has_lead else "no_prompt"


def _target(
    corpus: StoredCorpus, tokenizer: Any, found: dict[str, Any], is_record: bool, context: int | None
) -> dict[str, Any]:
    start, tokens, step = found["start"], found["end"] - found["start"], _SECRET_PROMPT_TOKENS
    prompt = start if is_record else start - max(0, start // step - 1) * step  # neighbours then share one pass
    if context and prompt + tokens + (not is_record) > context:
        prompt = min(prompt, max(context - 1 - tokens, context // 2))
        tokens = min(tokens, context - 1 - prompt)
    row = {
        "document": found["document"],
        "offset": start,
        "tokens": tokens,
        "prompt_tokens": prompt,
        "kind": found["kind"],
    }
    if found["kind"] == ANSWER:
        return row | {"value": None, "copied": False}
    return row | {
        "value": found["value"],
        "copied": holds(decode(tokenizer, corpus.document(found["document"])[start - prompt : start]), found["value"]),
    }
