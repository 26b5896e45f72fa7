"""The line that a token came from: its record's, or in a text file its own."""

from typing import Any

from byheart.data.tokenizer import decode
from byheart.data.tokens.store import StoredCorpus


class Lines:
    """Ask in reading order, and each text file is decoded once."""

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
