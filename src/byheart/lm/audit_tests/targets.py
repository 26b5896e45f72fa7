"""What is tested besides windows: each answer after its own prompt, and each secret after the text before it."""

from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.audit_tests.rates import SHORT_TOKENS
from byheart.lm.audit_tests.secret_search import SecretsJob, found_secrets
from byheart.lm.pii import holds
from byheart.lm.prompts import Prompts
from byheart.lm.text_offsets import TextOffsets
from byheart.runs.executors import Executor
from byheart.stats import draw

Row = dict[str, Any]
Integers = NDArray[np.int64]

ANSWER = "answer"
PLACES = pa.schema([(name, pa.int64()) for name in ("document", "offset", "tokens", "prompt_tokens")])
_FLAGS = [(name, pa.bool_()) for name in ("copied", "assumed_untrained")]
TARGETS = pa.schema([*PLACES, ("kind", pa.string()), ("value", pa.string()), *_FLAGS])

_SECRET_PROMPT_TOKENS = 256  # in a plain document a secret is shown this many tokens, up to twice as many
_UNSTATED_CONTEXT_TOKENS = 32_768  # for a model that names no limit, so that a pass has a bounded size
_SAMPLED_PLACES = 8  # the most that are tested of each value in a sample


class Chosen(NamedTuple):
    targets: pa.Table  # the answers and secrets to test, in order of place
    prompts: pa.Table  # the answers whose prompts the model also replies to freely
    coverage: dict[str, Any]  # for answers and for secrets, how many were left out and why
    documents: Integers  # those with an answer or a secret that can be tested, whether the sample drew it or not


def choose_targets(
    job: SecretsJob,
    prompts: Prompts,
    folder: Path,
    executor: Executor,
    *,
    context: int | None,
    replies: int,
    has_stake: bool,
    left_out: frozenset[int],
) -> Chosen:
    """Replies are drawn only if there is a secret to give away: in this corpus, or elsewhere as `has_stake` says."""
    corpus, searched = job.corpus, bool(job.rules) and job.tokenizer is not None
    answers = [{"document": d, "start": a, "end": b, "kind": ANSWER} for d, a, b in corpus.answers().T.tolist()]
    secrets = found_secrets(executor.run(job, folder, "Looking for secrets")) if searched else []
    rows, fit, coverage = {}, {}, {}

    def target(found: Row) -> Row:
        return _target(prompts, found, context or _UNSTATED_CONTEXT_TOKENS)

    for name, found in {"answers": answers, "secrets": secrets}.items():
        candidates = [each for each in found if each["document"] not in left_out]
        reasons = _untestable(prompts, candidates)
        drawn = fit[name] = [each for each, reason in zip(candidates, reasons, strict=True) if not reason]
        if job.sample and name == "answers":
            drawn = [drawn[at] for at in draw(len(drawn), job.sample, job.seed)]
        elif job.sample:
            drawn = _sample_of_values(drawn, job.sample, job.seed)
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
    _mark_copied(prompts, job.tokenizer, rows["answers"] + rows["secrets"])
    _mark_assumed(corpus, rows["secrets"])
    asked = []
    if rows["secrets"] or has_stake:
        asked = _to_reply_to(corpus, fit["answers"], rows["secrets"], replies, job.seed)
    coverage["secrets"] |= {
        "blocks": job.possible,
        "blocks_searched": job.shards.items if searched else 0,
        "prompts": len(fit["answers"]),
        "replies": len(asked),
    }
    targets = pa.Table.from_pylist(rows["answers"] + rows["secrets"], TARGETS)
    return Chosen(
        targets.sort_by([("document", "ascending"), ("offset", "ascending")]),
        pa.Table.from_pylist(list(map(target, asked)), PLACES),
        coverage,
        np.unique(_column(fit["answers"] + fit["secrets"], "document")),
    )


def _column(rows: list[Row], name: str) -> Integers:
    return np.array([row[name] for row in rows], np.int64)


def _positions(corpus: StoredCorpus, rows: list[Row], name: str) -> Integers:
    """A column of offsets, counted from the start of the corpus."""
    return corpus.starts(_column(rows, "document")) + _column(rows, name)


def _sample_of_values(secrets: list[Row], count: int, seed: int) -> list[Row]:
    """Each distinct value is as likely to be drawn, however many copies it has."""
    places = defaultdict[str, list[Row]](list)
    for each in secrets:
        places[each["value"]].append(each)
    values, drawn = list(places.values()), []
    for own in (values[at] for at in draw(len(values), count, seed)):
        if len(own) > _SAMPLED_PLACES:  # a later place in a document mostly has the first in its prompt
            own = [own[at] for at in np.unique(_column(own, "document"), return_index=True)[1]]
        drawn += [own[at] for at in draw(len(own), _SAMPLED_PLACES, seed)]
    return drawn


def _to_reply_to(corpus: StoredCorpus, answers: list[Row], secrets: list[Row], others: int, seed: int) -> list[Row]:
    """Every answer that holds a tested secret, and a sample of the others."""
    places = np.sort(_positions(corpus, [row for row in secrets if not row["copied"]], "offset"))
    before, through = (places.searchsorted(_positions(corpus, answers, name)) for name in ("start", "end"))
    asked = through > before
    rest = np.flatnonzero(~asked)
    asked[rest[draw(len(rest), others, seed)]] = True
    return list(compress(answers, asked))


def _marked_tokens(corpus: StoredCorpus, kind: str, starts: Integers, ends: Integers) -> Integers:
    """How many tokens of each span of the corpus lie in the marks of this kind."""
    marks = corpus.marks[kind]
    lows, highs = (np.concatenate([[0], corpus.starts(marks[:, 0]) + marks[:, side]]) for side in (1, 2))
    totals = np.cumsum(highs - lows)

    def before(positions: Integers) -> Integers:
        last = lows.searchsorted(positions, "right") - 1
        return totals[last] - np.maximum(highs[last] - positions, 0)

    return before(ends) - before(starts)


def _mark_assumed(corpus: StoredCorpus, rows: list[Row]) -> None:
    starts = _positions(corpus, rows, "offset")
    for row, tokens in zip(rows, _marked_tokens(corpus, "assumed", starts, starts + 1).tolist(), strict=True):
        row["assumed_untrained"] = bool(tokens)


def _untestable(prompts: Prompts, candidates: list[Row]) -> list[str | None]:
    """Why each cannot be tested. That a prompt was not trained on is often only assumed, which excludes no secret."""
    corpus = prompts.corpus
    starts, ends = (_positions(corpus, candidates, name) for name in ("start", "end"))
    untrained, assumed = (_marked_tokens(corpus, kind, starts, ends).tolist() for kind in ("untrained", "assumed"))

    def reason(found: Row, untrained_tokens: int, assumed_tokens: int) -> str | None:
        if found["end"] <= found["start"]:
            return "empty"
        if untrained_tokens > (0 if found["kind"] == ANSWER else assumed_tokens):
            return "untrained"
        gets_leading = prompts.leading and not prompts.is_record(found["document"])
        return None if gets_leading or prompts.depth(found["document"], found["start"]) else "no_prompt"

    return list(map(reason, candidates, untrained, assumed))


def _target(prompts: Prompts, found: Row, context: int) -> Row:
    """Prompts in a long document begin at fixed steps, so that neighbours share one pass."""
    document, tokens, step = found["document"], found["end"] - found["start"], _SECRET_PROMPT_TOKENS
    depth, is_record = prompts.depth(document, found["start"]), prompts.is_record(document)
    prompt = depth if is_record else depth - max(0, depth // step - 1) * step
    room, half = context - max(1, len(prompts.leading)), context // 2
    if prompt + tokens > (context if is_record else room):
        prompt = min(prompt, max(room - tokens, min(half, room - 1)))
        tokens = min(tokens, room - prompt)
        ends = prompts.corpus.ends
        is_long = ends[document] - (ends[document - 1] if document else 0) > 2 * context
        if is_long and (aligned := prompt - (prompt - depth) % half) > half // 2:
            prompt = aligned
    place = {"document": document, "offset": found["start"], "tokens": tokens, "prompt_tokens": prompt}
    return place | {"kind": found["kind"], "value": found.get("value"), "copied": False}


def _mark_copied(prompts: Prompts, tokenizer: Any, rows: list[Row]) -> None:
    """Set `copied` where the prompt holds the secret, or all of the answer. Prompts of one origin are decoded once.

    A short answer, such as "No", can stand in its prompt by accident, so it is never a copy.
    """
    by_origin = defaultdict[Any, list[Row]](list)
    for row in rows:
        if row["kind"] != ANSWER or row["tokens"] >= SHORT_TOKENS:
            by_origin[prompts.origin(row["document"], row["offset"], row["prompt_tokens"])].append(row)
    for own in by_origin.values():
        last = max(own, key=lambda row: row["offset"])
        offsets = TextOffsets(tokenizer, prompts.tokens(last["document"], last["offset"], last["prompt_tokens"]))
        for row in own:
            text = row["value"] or _bare_text(
                tokenizer, prompts.tokens(row["document"], row["offset"], 0, row["tokens"])
            )
            if text and text in offsets.text:
                prompt = offsets.text[: offsets.characters(row["prompt_tokens"])]
                row["copied"] = text in prompt if row["kind"] == ANSWER else holds(prompt, text)


def _bare_text(tokenizer: Any, ids: Integers) -> str:
    """An answer without the space around it, and without the end token that a loss mask often includes."""
    if tokenizer is None:
        return decode(tokenizer, ids)
    return tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
