"""Records from JSON Lines and from JSON arrays, streamed."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from byheart.data.records import MAX_RECORD_CHARACTERS, Record, Source, too_large
from byheart.data.streams import bounded_lines
from byheart.errors import InputError

_BLOCK_CHARACTERS = 1 << 20
_FILLER = re.compile(r"[\s\ufeff]*")  # joining files leaves byte-order marks between their records
_DECODER = json.JSONDecoder()


def read_json_lines(text: TextIO, source: Source) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(text, source), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _malformed(source, number, error) from None
            yield Record(number, value)


def read_json(text: TextIO, source: Source) -> Iterator[Record]:
    """The items of a top-level array, or top-level values that follow one another."""
    cursor = _Cursor(text, source)
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.record()
        elif not cursor.take("]"):
            yield cursor.record()
            while cursor.take(","):
                yield cursor.record()
            if not cursor.take("]"):
                cause = "expecting ',' or ']'" if cursor.peek() else "the file ends inside the array"
                raise _malformed(source, cursor.line, ValueError(cause))


class _Cursor:
    """A position in a JSON text that is held in memory only a block at a time."""

    def __init__(self, text: TextIO, source: Source) -> None:
        self._text, self._source = text, source
        self._buffer, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            filler = _FILLER.match(self._buffer, self._at)
            self._move_to(filler.end() if filler else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def record(self) -> Record:
        self.peek()
        line = self.line
        value, end = self._decode()
        self._move_to(end)
        return Record(line, value)

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # An error at the very end of the buffer, or inside an open string, may only be the block's edge.
                cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string")
                if cut and len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_large(self._source.at(self.line)) from None
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                if not (cut and self._read_more()):
                    raise _malformed(self._source, line, error) from None
            except (ValueError, RecursionError) as error:
                raise _malformed(self._source, self.line, error) from None

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(max(_BLOCK_CHARACTERS, len(rest)))  # doubling keeps a long record linear
        self._buffer, self._at = rest + more, 0
        return bool(more)


def _malformed(source: Source, line: int, error: Exception) -> InputError:
    cause = str(getattr(error, "msg", error)).removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"{source.at(line)}: this is not valid JSON ({cause}). Fix or remove that record; "
        "if the file is of another kind, say which with --format."
    )
