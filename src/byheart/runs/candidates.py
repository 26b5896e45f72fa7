"""Candidate findings: each place where one test saw the model give out training text."""

from typing import Any

import numpy as np
import pyarrow as pa

PASSAGE = "passage"
MATCHES = ["exact", "sampled", "near"]  # the best first
CANDIDATES = pa.schema(
    [
        *((name, pa.string()) for name in ("kind", "test", "match", "elicited_by", "subject")),
        *((name, pa.int64()) for name in ("document", "offset", "tokens", "prompt_tokens", "duplicates")),
        ("category", pa.string()),
        ("probability", pa.float64()),
        *((name, pa.bool_()) for name in ("sensitive", "by_base")),
        *((name, pa.int64()) for name in ("reply_document", "reply_offset", "strangers")),
        # Where the model's output begins and how long it is, if that is not the whole text. `prompt_tokens` precede it.
        *((name, pa.int64()) for name in ("output_offset", "output_tokens")),
        ("place", pa.string()),
        *((name, pa.large_string()) for name in ("prompt", "text", "output", "reply_prompt")),
    ]
)

_DEFAULTS = {"match": "exact", "elicited_by": "own_prefix", "sensitive": False, "by_base": False}


def candidates(table: pa.Table, **given: Any) -> pa.Table:
    """A candidate for each row of a table of spans. A `given` column, or one value for all, replaces the table's."""
    columns = _DEFAULTS | dict(zip(table.column_names, table.columns, strict=True))
    columns |= {"by_base": columns.get("extracted_by_base", columns["by_base"])} | given
    columns.setdefault("output", columns["text"])
    values = (columns.get(name) for name in CANDIDATES.names)
    return pa.table([[each] * len(table) if each is None or np.isscalar(each) else each for each in values], CANDIDATES)


def reproduced(table: pa.Table) -> pa.Table:
    """The spans that the model gave out. What only repeats its prompt is never a finding."""
    return table.filter(table["extracted"].to_numpy() & ~table["copied"].to_numpy())


def of_passages(passages: pa.Table, settings: dict[str, Any]) -> pa.Table:
    """One prompt draws out the first window of each. The others were prompted with the true text."""
    passages, prompt_tokens = passages.filter(~passages["copied"].to_numpy()), settings["prompt_tokens"]
    places = [
        f"{row['source']}, line {row['line']}" if row["row"] is None else f"{row['source']}, row {row['row']}"
        for row in passages.select(["source", "line", "row"]).to_pylist()
    ]
    offsets = passages["offset"].to_numpy() + prompt_tokens
    shape = {"prompt_tokens": prompt_tokens, "output_tokens": settings["continuation_tokens"]}
    return candidates(passages, kind=PASSAGE, offset=offsets, place=places, **shape)


def elicitation(secret: dict[str, Any]) -> dict[str, Any]:
    """Which prompt drew out a leaked secret, from its row."""
    asked, heldout = secret["volunteered_in"], secret.get("volunteered_in_heldout")
    if (asked, heldout) == (None, None) or (secret["extracted"] and not secret["copied"]):
        return {"elicited_by": "own_prefix"}
    if asked is None:
        return {"elicited_by": "heldout_prompt", "reply_document": heldout}
    return {"elicited_by": "own_prompt" if asked == secret["document"] else "other_prompt", "reply_document": asked}
