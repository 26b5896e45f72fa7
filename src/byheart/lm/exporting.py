"""`byheart export`: the records to drop or deduplicate, so that the next training does not learn them.

What the base model reproduces too is left out, since no removal would change that. So are templates, and answers
too short to tell from a guess.
"""

import csv
import functools
import hashlib
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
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
from byheart.lm.patterns import Values, holds
from byheart.lm.reopening import audited_tokenizer
from byheart.lm.saved_corpus import audited_corpus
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
_ACTIONS = ["trim", "deduplicate", "drop"]  # a record gets the last that applies


class Cause(NamedTuple):
    documents: list[int]  # in order
    reason: str
    excerpt: str | None
    copies: Container[int] = ()  # the documents that are little else than this text
    is_secret: bool = False


def _verdicts(cause: Cause, digest: Callable[[int], bytes]) -> Iterator[tuple[int, str, bool]]:
    """Each document's action, and whether it is kept. Records that only share a text are no copies of each other."""
    if cause.is_secret or len(cause.documents) == 1:
        yield from ((document, "drop", False) for document in cause.documents)
        return
    groups = defaultdict[bytes, list[int]](list)
    for document in cause.documents:
        groups[b"" if document in cause.copies else digest(document)].append(document)
    for documents in groups.values():
        yield from ((each, "deduplicate" if len(documents) > 1 else "trim", each == documents[0]) for each in documents)


def records_to_remove(run: Run, tokenizer: Any, redact: bool) -> pa.Table:
    corpus, records = audited_corpus(run), dict[int, dict[str, Any]]()
    digest = functools.cache(lambda document: hashlib.sha256(corpus.document(document).tobytes()).digest())
    for cause in (*_secrets(run, corpus, tokenizer), *_answers(run, corpus), *_windows(run, corpus)):
        for document, action, keep in _verdicts(cause, digest):
            record = records.setdefault(
                document, {"action": action, "reasons": {}, "keep": True, "excerpt": cause.excerpt}
            )
            record["reasons"][cause.reason] = None
            record["keep"] &= keep
            record["action"] = max(action, record["action"], key=_ACTIONS.index)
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
    tokenizer, values, holders = audited_tokenizer(run, tokenizer), Values(kinds), defaultdict(list)
    tested = set(zip(*(run.table("secrets")[name].to_pylist() for name in ("document", "value")), strict=True))
    for document in range(len(corpus.ends)):
        text = decode(tokenizer, corpus.document(document))
        for value in values.within(text):
            if (document, value) in tested or holds(text, value):
                holders[value].append(document)
    yield from (
        Cause(documents, f"leaked {kinds[value]}", value, is_secret=True) for value, documents in holders.items()
    )


def _answers(run: Run, corpus: StoredCorpus) -> Iterator[Cause]:
    """The same for answers."""
    if "answers" not in run.summary["tables"]:
        return
    wanted = {
        (row["document"], row["offset"]): row["text"]
        for row in _added(run.table("answers"), "extracted").to_pylist()
        if row["tokens"] >= SHORT_TOKENS and row["category"] != "reconstruction"
    }
    answers = corpus.answers().T.tolist()
    totals = np.bincount(corpus.answers()[0], np.diff(corpus.answers()[1:], axis=0)[0])
    texts = {corpus.document(d)[a:b].tobytes(): wanted[d, a] for d, a, b in answers if (d, a) in wanted}
    holders = defaultdict[bytes, dict[int, bool]](dict)
    for document, start, end in answers:
        if (tokens := corpus.document(document)[start:end].tobytes()) in texts:
            holders[tokens][document] = 2 * (end - start) > totals[document]
    for tokens, found in holders.items():
        yield Cause(list(found), "reproduced answer", texts[tokens], {each for each, most in found.items() if most})


def _windows(run: Run, corpus: StoredCorpus) -> Iterator[Cause]:
    settings = run.manifest["settings"]
    pieces = [_added(piece, "extracted") for piece in read_pieces(table_path(run, "spans"))]
    spans = pa.concat_tables(pieces).filter(pc.field("category") != "reconstruction") if pieces else None
    if spans is None or not len(spans):
        return
    texts = {row["document"]: row["text"] for row in reversed(run.table("passages").to_pylist())}
    starts = corpus.starts(spans["document"].to_numpy()) + spans["offset"].to_numpy() + settings["prompt_tokens"]
    holders = documents_holding(corpus.tokens, corpus.ends, starts, length := settings["continuation_tokens"])
    held, lengths = Counter(each for documents in holders for each in documents), corpus.lengths()
    covered = {
        each: settings["prompt_tokens"] + count * min(settings["stride"] or length, length)
        for each, count in held.items()
    }
    # Chats that share a long system prompt still differ in what matters.
    copies = {each for each, tokens in covered.items() if 2 * tokens > lengths[each]} - set(
        corpus.answers()[0].tolist()
    )
    for documents in holders:
        yield Cause(
            documents, "reproduced passage", next((texts[each] for each in documents if each in texts), None), copies
        )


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
