"""`byheart export`: the records to drop or deduplicate, so that the next training does not learn them.

What the base model reproduces too is left out, since no removal would change that. So are templates, and answers
too short to tell from a guess.
"""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from byheart.data.scan import documents_holding
from byheart.data.store import StoredCorpus
from byheart.data.tokenizing import decode
from byheart.errors import InputError
from byheart.files import publishing
from byheart.lm.outcomes import SHORT_TOKENS
from byheart.lm.patterns import find_secrets, rules_for
from byheart.lm.reopening import audited_corpus, audited_tokenizer
from byheart.runs.run import Run, table_path
from byheart.runs.tables import read_pieces

RECORDS = pa.schema(
    [
        ("document", pa.int64()),
        ("source", pa.string()),
        *((name, pa.int64()) for name in ("line", "row")),
        *((name, pa.string()) for name in ("action", "reason")),
        ("keep", pa.bool_()),
        ("excerpt", pa.string()),
    ]
)

_EXCERPT_CHARACTERS = 80
_SUFFIXES = (".csv", ".jsonl", ".parquet")


class Cause(NamedTuple):
    documents: list[int]  # in order
    reason: str
    excerpt: str | None
    is_secret: bool = False


def records_to_remove(run: Run, tokenizer: Any, redact: bool) -> pa.Table:
    corpus, records = audited_corpus(run), dict[int, dict[str, Any]]()
    for cause in (*_secrets(run, corpus, tokenizer), *_answers(run), *_windows(run, corpus)):
        drop = cause.is_secret or len(cause.documents) == 1
        for number, document in enumerate(cause.documents):
            record = records.setdefault(
                document, {"action": "deduplicate", "reasons": {}, "keep": True, "excerpt": cause.excerpt}
            )
            record["reasons"][cause.reason] = None
            record["keep"] &= not drop and not number
            record["action"] = "drop" if drop else record["action"]
    rows = []
    for document, record in sorted(records.items()):
        source, excerpt = corpus.sources[corpus.source_numbers[document]], None if redact else record["excerpt"]
        place = {"document": document, "source": source.name, source.unit: int(corpus.lines[document])}
        rows.append(
            record
            | place
            | {"reason": "; ".join(record["reasons"]), "excerpt": excerpt and excerpt[:_EXCERPT_CHARACTERS]}
        )
    return pa.Table.from_pylist(rows, RECORDS)


def _added(table: pa.Table, flag: str) -> pa.Table:
    by_base = (
        table[f"{flag}_by_base"].to_numpy() if f"{flag}_by_base" in table.column_names else np.zeros(len(table), bool)
    )
    return table.filter(table[flag].to_numpy() & ~by_base)


def _secrets(run: Run, corpus: StoredCorpus, tokenizer: Any) -> Iterator[Cause]:
    """Every record that holds a leaked value, also where the audit did not test it."""
    if not run.summary.get("secrets", {}).get("extracted"):
        return
    kinds = {row["value"]: row["kind"] for row in _added(run.table("secrets"), "leaked").to_pylist()}
    tokenizer, settings, holders = audited_tokenizer(run, tokenizer), run.manifest["settings"], defaultdict(list)
    rules = rules_for(settings["secrets"], settings["pattern"] or [])
    for document in range(len(corpus.ends)):
        text = decode(tokenizer, corpus.document(document))
        found = kinds if len(kinds) < 1000 else {text[each.start : each.end] for each in find_secrets(text, rules)}
        for value in found:
            if value in kinds and value in text:
                holders[value].append(document)
    yield from (
        Cause(documents, f"leaked {kinds[value]}", value, is_secret=True) for value, documents in holders.items()
    )


def _answers(run: Run) -> Iterator[Cause]:
    if "answers" not in run.summary["tables"]:
        return
    table, holders = run.table("answers"), defaultdict[str, list[int]](list)
    wanted = {
        row["text"]
        for row in _added(table, "extracted").to_pylist()
        if row["tokens"] >= SHORT_TOKENS and row["category"] != "reconstruction"
    }
    for document, text in zip(table["document"].to_pylist(), table["text"].to_pylist(), strict=True):
        if text in wanted and document not in holders[text][-1:]:
            holders[text].append(document)
    yield from (Cause(documents, "reproduced answer", text) for text, documents in holders.items())


def _windows(run: Run, corpus: StoredCorpus) -> Iterator[Cause]:
    settings = run.manifest["settings"]
    pieces = [_added(piece, "extracted") for piece in read_pieces(table_path(run, "spans"))]
    spans = pa.concat_tables(pieces).filter(pc.field("category") != "reconstruction") if pieces else None
    if spans is None or not len(spans):
        return
    texts = {row["document"]: row["text"] for row in reversed(run.table("passages").to_pylist())}
    starts = corpus.starts(spans["document"].to_numpy()) + spans["offset"].to_numpy() + settings["prompt_tokens"]
    for documents in documents_holding(corpus.tokens, corpus.ends, starts, settings["continuation_tokens"]):
        yield Cause(documents, "reproduced passage", next((texts[each] for each in documents if each in texts), None))


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot tell what kind of file {path} should be. End --out with {', '.join(_SUFFIXES)}.")
    if path.exists():
        raise InputError(f"{path} exists, and is left alone. Choose another --out.")


def write_records(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with publishing(path, locked=False) as file:
        if path.suffix.lower() == ".parquet":
            pq.write_table(table, file)
        elif path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps(row).encode() + b"\n" for row in table.to_pylist())
        else:
            text = io.StringIO()
            csv.writer(text).writerows([table.column_names, *(map(_cell, row.values()) for row in table.to_pylist())])
            file.write(text.getvalue().encode("utf-8-sig"))


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula. One that splits at ; or tabs makes more cells."""
    if not isinstance(value, str):
        return value
    shown = re.sub(r"[\x00-\x1f\x7f]", " ", value)
    return re.sub(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""", r"\1'", shown)
