"""Finding a text in the records themselves, so that tokenization cannot hide it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from byheart.data.chat.dialogues import Dialogue
from byheart.data.marks import Marked
from byheart.data.readers.inputs import Inputs
from byheart.data.tokenizer import decode
from byheart.errors import InputError

_EXCERPT_CHARACTERS = 30  # on each side


class Place(NamedTuple):
    document: int
    source: str
    line: int  # or row, from 1; in a text file, the line of the text itself
    character: int  # from 0, in the record's text; a chat's messages are joined by line breaks
    excerpt: str


class Places(list[Place]):
    """The first places where a text occurs. `total` and `documents` count all of them."""

    total = 0
    documents = 0


def occurrences(inputs: Inputs, tokenizer: Any, text: str, limit: int | None, counts: Places) -> Iterator[Place]:
    """Up to `limit` occurrences, overlapping ones too. All of them are added to `counts`."""
    if not isinstance(text, str) or not text:
        raise InputError("There is no text to look for. Give at least one character.")
    for document, (number, line, content) in enumerate(inputs):
        source = inputs.sources[number]
        if isinstance(content, Dialogue):
            content = content.text()
        elif not isinstance(content, str):
            if tokenizer is None:
                raise InputError(f"{source.at(line)} holds token ids. Name their tokenizer with --tokenizer.")
            content = decode(tokenizer, content.ids if isinstance(content, Marked) else content)
        at, counted = content.find(text), 0
        if at >= 0:
            counts.documents += 1
        while at >= 0:
            counts.total += 1
            if limit is None or counts.total <= limit:
                if source.format == "text":
                    line, counted = line + content.count("\n", counted, at), at
                excerpt = content[max(0, at - _EXCERPT_CHARACTERS) : at + len(text) + _EXCERPT_CHARACTERS]
                yield Place(document, source.name, line, at, excerpt)
            at = content.find(text, at + 1)
