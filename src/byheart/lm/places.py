"""Where text came from: the file and line of each document, and of each token."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus

PLACE = [("source", pa.string()), ("line", pa.int64()), ("row", pa.int64())]
DOCUMENTS = pa.schema([("document", pa.int64()), *PLACE, ("tokens", pa.int64())])

_PIECE_DOCUMENTS = 65_536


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


class Lines:
    """A token's line is its record's, or in a text file its own. Asked in reading order, it decodes each file once."""

    def __init__(self, corpus: StoredCorpus, tokenizer: Any) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        self._counted = (-1, 0, 0)  # a text file, a token in it, and the line breaks before that token

    def line(self, document: int, offset: int) -> int:
        corpus, (counted, since, breaks) = self._corpus, self._counted
        if corpus.sources[corpus.source_numbers[document]].format != "text":
            return int(corpus.lines[document])
        if counted != document or since > offset:
            since = breaks = 0
        breaks += decode(self._tokenizer, corpus.document(document)[since:offset]).count("\n")
        self._counted = document, offset, breaks
        return int(corpus.lines[document]) + breaks

    def place(self, document: int, offset: int) -> str:
        return self._corpus.sources[self._corpus.source_numbers[document]].at(self.line(document, offset))
