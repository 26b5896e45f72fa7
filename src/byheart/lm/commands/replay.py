"""`byheart replay`: letting the audited model write a finding again."""

from typing import Any

import pyarrow.compute as pc

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus
from byheart.errors import InputError
from byheart.lm.audit.saved_run import audited_model
from byheart.lm.audit_tests.jobs import free_replies
from byheart.lm.audit_tests.passages import split_text
from byheart.lm.pii import holds
from byheart.lm.places import Lines
from byheart.lm.prompts import Prompts, audited_leading_tokens, with_bos
from byheart.models.causal import CausalModel
from byheart.models.logits import greedy
from byheart.runs.run import Run, table_path
from byheart.runs.tables import read_pieces
from byheart.validation import whole

_MOST_FINDINGS = 10


def run_replay(
    run: Run, document: int, offset: int | None, model: Any, tokenizer: Any, **loading: Any
) -> list[dict[str, Any]]:
    rows = _tested(run, whole("document", document, 0), None if offset is None else whole("offset", offset, 0))
    corpus, settings, replays = StoredCorpus(run.path / "corpus"), run.manifest["settings"], []
    model, tokenizer = audited_model(run, model, tokenizer, **loading)
    prompts = Prompts(corpus, audited_leading_tokens(run.summary))
    lines = Lines(corpus, tokenizer)
    for test, row in rows:
        if test == "window":
            start, count = row["offset"] + settings["prompt_tokens"], settings["continuation_tokens"]
            window = prompts.tokens(document, start, settings["prompt_tokens"], count)
            ids = next(with_bos(window[None], prompts.leading))[1][0]
        else:
            start, count = row["offset"], row["tokens"]
            ids = prompts.shown(document, start, row["prompt_tokens"], count)
        prompt, truth = ids[:-count], ids[-count:]
        made = greedy(model, [prompt], count)[0]
        (before, expected), (_, output) = (split_text(tokenizer, prompt, each) for each in (truth, made))
        place = {"test": test, "document": document, "offset": row["offset"], "place": lines.place(document, start)}
        shown = {"prompt": before, "expected": expected, "output": output, "extracted": bool((made == truth).all())}
        if row.get("leaked") and (row["copied"] or not row["extracted"]):
            shown = _volunteered(run, row, model, tokenizer) or shown
        replays.append(place | shown)
    return replays


def _volunteered(run: Run, secret: dict[str, Any], model: CausalModel, tokenizer: Any) -> dict[str, Any] | None:
    """The reply in which the model gave the secret away, to whichever prompt that was."""
    sources = [("volunteered_in", "corpus", "replies"), ("volunteered_in_heldout", "heldout", "heldout_replies")]
    for column, store, table in sources:
        if (document := secret.get(column)) is not None:
            rows = run.table(table).filter(pc.field("document") == document).to_pylist()
            prompts = Prompts(StoredCorpus(run.path / store), audited_leading_tokens(run.summary))
            for row in (each for each in rows if holds(each["reply"], secret["value"])):
                prompt = prompts.shown(document, row["offset"], row["prompt_tokens"])
                if not holds(before := decode(tokenizer, prompt), secret["value"]):
                    (output,) = free_replies(model, tokenizer, [prompt], [row["tokens"]])
                    shown = {"prompt": before, "expected": secret["value"], "output": output}
                    return shown | {"extracted": holds(output, secret["value"])}
    return None


def _tested(run: Run, document: int, offset: int | None) -> list[tuple[str, dict[str, Any]]]:
    """What was tested at `offset`; or else the document's findings, and failing those all that was tested in it."""
    rows = []
    for test, name in {"secret": "secrets", "answer": "answers", "window": "spans"}.items():
        for piece in read_pieces(table_path(run, name)) if name in run.summary["tables"] else ():
            rows += [(test, row) for row in piece.filter(pc.equal(piece["document"], document)).to_pylist()]
    chosen = [
        (test, row)
        for test, row in rows
        if row["offset"] == offset or (offset is None and row.get("leaked", row["extracted"] and not row.get("copied")))
    ]
    if offset is None:
        chosen = chosen or rows
    if not chosen:
        offsets = sorted({row["offset"] for _, row in rows})
        way = (
            f"Its tested offsets begin {', '.join(map(str, offsets[:8]))}."
            if rows
            else "Take the numbers from the report."
        )
        raise InputError(f"Nothing was tested in document {document}{f' at offset {offset}' if rows else ''}. {way}")
    return chosen[:_MOST_FINDINGS]
