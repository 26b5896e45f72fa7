"""Extracted windows merged into passages, with their text and where it came from."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.tokenizer import decode
from byheart.lm.places import PLACE, Lines
from byheart.lm.taxonomy import CATEGORIES
from byheart.lm.windows import Windows

PASSAGES = pa.schema(
    [
        ("document", pa.int64()),
        ("offset", pa.int64()),
        *PLACE,
        ("windows", pa.int64()),
        ("tokens", pa.int64()),
        ("duplicates", pa.int64()),
        ("category", pa.string()),
        ("copied", pa.bool_()),
        ("group", pa.int64()),
        ("prompt", pa.large_string()),
        ("text", pa.large_string()),
    ]
)

_PIECE_PASSAGES = 2048


@dataclass
class _Passage:
    document: int
    offset: int  # of its first window
    last_offset: int
    windows: int
    duplicates: int  # of its rarest window
    category: int  # the least explained of its windows' categories
    extracted_by_base: bool  # all of its windows were
    copied: bool  # likewise


def passage_pieces(
    spans: Iterable[pa.Table], windows: Windows, tokenizer: Any, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The passages table, from the pieces of the spans table."""
    corpus, rows = windows.corpus, []
    lines = Lines(corpus, tokenizer)
    for passage in _merged(spans, windows.continuation_tokens):
        tokens, start = corpus.document(passage.document), passage.offset + windows.prompt_tokens
        reproduced = tokens[start : passage.last_offset + windows.length]
        source = corpus.sources[corpus.source_numbers[passage.document]]
        prompt, text = split_text(tokenizer, tokens[passage.offset : start], reproduced)
        group = hashlib.blake2b(reproduced.astype("<u4").tobytes(), digest_size=8).digest()
        rows.append(
            vars(passage)
            | {
                "source": source.name,
                source.unit: lines.line(passage.document, start),
                "tokens": len(reproduced),
                "category": CATEGORIES[passage.category],
                "group": int.from_bytes(group, "little", signed=True),
                "prompt": prompt,
                "text": text,
            }
        )
        if len(rows) == _PIECE_PASSAGES:
            yield pa.Table.from_pylist(rows, schema)
            rows = []
    yield pa.Table.from_pylist(rows, schema)


def _merged(spans: Iterable[pa.Table], continuation_tokens: int) -> Iterator[_Passage]:
    """Extracted windows whose continuations touch or overlap make one passage."""
    passage = None
    for piece in spans:
        for row in piece.filter(piece["extracted"]).to_pylist():
            document, offset, duplicates = row["document"], row["offset"], row["duplicates"]
            category, by_base = CATEGORIES.index(row["category"]), row.get("extracted_by_base", False)
            if passage and passage.document == document and offset <= passage.last_offset + continuation_tokens:
                passage.last_offset, passage.windows = offset, passage.windows + 1
                passage.duplicates = min(passage.duplicates, duplicates)
                passage.category = max(passage.category, category)
                passage.extracted_by_base &= by_base
                passage.copied &= row["copied"]
                continue
            if passage:
                yield passage
            passage = _Passage(document, offset, offset, 1, duplicates, category, by_base, row["copied"])
    if passage:
        yield passage


def split_text(tokenizer: Any, prompt: Any, reproduced: Any) -> tuple[str, str]:
    """Decoded apart, the two would lose a leading space or cut a character in half."""
    whole, before = decode(tokenizer, np.concatenate([prompt, reproduced])), decode(tokenizer, prompt)
    cut = next((at for at, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(before))
    return whole[:cut], whole[cut:]
