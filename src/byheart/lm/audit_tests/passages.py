"""The evidence: extracted windows merged into passages, with their text and where it came from."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus
from byheart.lm.places import Lines
from byheart.lm.taxonomy import CATEGORIES
from byheart.lm.windows import Windows

_PLACE = [("source", pa.string()), ("line", pa.int64()), ("row", pa.int64())]
DOCUMENTS = pa.schema([("document", pa.int64()), *_PLACE, ("tokens", pa.int64())])
PASSAGES = pa.schema(
    [
        ("document", pa.int64()),
        ("offset", pa.int64()),
        *_PLACE,
        ("windows", pa.int64()),
        ("tokens", pa.int64()),
        ("duplicates", pa.int64()),
        ("category", pa.string()),
        ("group", pa.int64()),
        ("prompt", pa.large_string()),
        ("text", pa.large_string()),
    ]
)

_PIECE_PASSAGES = 2048
_PIECE_DOCUMENTS = 65_536


@dataclass
class _Passage:
    document: int
    offset: int  # of its first window
    last_offset: int
    windows: int
    duplicates: int  # of its rarest window
    category: int  # the least explained of its windows' categories


def document_pieces(corpus: StoredCorpus) -> Iterator[pa.Table]:
    """The documents table: where each record came from."""
    names = pa.array([source.name for source in corpus.sources])
    in_rows = np.array([source.unit == "row" for source in corpus.sources])
    for start in range(0, len(corpus.ends), _PIECE_DOCUMENTS):
        numbers = np.arange(start, min(start + _PIECE_DOCUMENTS, len(corpus.ends)))
        sources, lines = corpus.source_numbers[numbers], corpus.lines[numbers]
        columns = [
            numbers,
            names.take(sources),
            pa.array(lines, mask=in_rows[sources]),
            pa.array(lines, mask=~in_rows[sources]),
            corpus.ends[numbers] - corpus.starts(numbers),
        ]
        yield pa.table(columns, schema=DOCUMENTS)


def passage_pieces(spans: Iterable[pa.Table], windows: Windows, tokenizer: Any) -> Iterator[pa.Table]:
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
            yield pa.Table.from_pylist(rows, PASSAGES)
            rows = []
    yield pa.Table.from_pylist(rows, PASSAGES)


def _merged(spans: Iterable[pa.Table], continuation_tokens: int) -> Iterator[_Passage]:
    """Extracted windows whose continuations touch or overlap make one passage."""
    passage = None
    for piece in spans:
        hits = piece.filter(piece["extracted"])
        columns = (hits[name].to_pylist() for name in ("document", "offset", "duplicates", "category"))
        for document, offset, duplicates, name in zip(*columns, strict=True):
            category = CATEGORIES.index(name)
            if passage and passage.document == document and offset <= passage.last_offset + continuation_tokens:
                passage.last_offset, passage.windows = offset, passage.windows + 1
                passage.duplicates = min(passage.duplicates, duplicates)
                passage.category = max(passage.category, category)
                continue
            if passage:
                yield passage
            passage = _Passage(document, offset, offset, 1, duplicates, category)
    if passage:
        yield passage


def split_text(tokenizer: Any, prompt: Any, reproduced: Any) -> tuple[str, str]:
    """Decoded apart, the two would lose a leading space or cut a character in half."""
    whole, before = decode(tokenizer, np.concatenate([prompt, reproduced])), decode(tokenizer, prompt)
    cut = next((at for at, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(before))
    return whole[:cut], whole[cut:]
