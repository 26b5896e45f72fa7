"""Records from JSON Lines and from JSON arrays, streamed, and from a file that is one JSON object."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, TextIO

from byheart.data.readers.json_layouts import Unwrapper, is_message
from byheart.data.readers.streams import BlankLimit, bounded_lines
from byheart.data.records import MAX_DEPTH, MAX_RECORD_CHARACTERS, Record, Source, check_depth, too_deep, too_large
from byheart.data.splits import Split
from byheart.errors import InputError

# An object is held in memory whole, since its last key can show that it is one record.
MAX_OBJECT_CHARACTERS = 128_000_000
MAX_OBJECT_ITEMS = 2_000_000

_BLOCK_CHARACTERS = 1 << 20
_FILLER = re.compile(r"[\s\ufeff]*")  # joining files leaves byte-order marks between their records
_DECODER = json.JSONDecoder()


def read_json_lines(text: TextIO, source: Source, field: str | None, split: Split) -> Iterator[Record]:
    records = _lines(text, source)
    start = list(islice(records, 2))
    # pandas writes a whole table on one line, unless it is told lines=True.
    unwrapped = Unwrapper(source, field, split).records(start[0], {}) if len(start) == 1 else None
    yield from unwrapped or start
    yield from records


def _lines(text: TextIO, source: Source) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(text, source), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _malformed(source, number, error) from None
            if line.count("[") + line.count("{") > MAX_DEPTH:
                check_depth(value, source.at(number))
            yield Record(number, value)


def read_json(text: TextIO, source: Source, field: str | None, split: Split) -> Iterator[Record]:
    """The items of a top-level array, the records in a lone object, or top-level values that follow one another."""
    cursor = _Cursor(text, source)
    if cursor.peek() == "{":
        start = cursor.offset
        whole, lines = _first_object(cursor, source)
        size = cursor.offset - start
        unwrapped = None if cursor.peek() else Unwrapper(source, field, split).records(whole, lines)
        if unwrapped is None and size > MAX_RECORD_CHARACTERS:
            raise too_large(source.at(whole.line))
        for record in unwrapped or [whole]:
            check_depth(record.value, source.at(record.line))
            yield record
    while mark := cursor.peek():
        if mark == "[":
            yield from _array(cursor, source)
        else:
            yield cursor.record()


def _array(cursor: "_Cursor", source: Source) -> Iterator[Record]:
    """An array of messages or of token ids is one record."""
    line, start = cursor.line, cursor.offset
    items = cursor.items()
    if (first := next(items, None)) is None:
        return
    if not (is_message(first.value) or type(first.value) is int):
        yield first
        yield from items
        return
    values = [first.value]
    for item in items:
        values.append(item.value)
        if cursor.offset - start > MAX_RECORD_CHARACTERS or len(values) > MAX_OBJECT_ITEMS:
            raise too_large(source.at(line))
    yield Record(line, values)


def _first_object(cursor: "_Cursor", source: Source) -> tuple[Record, dict[str, list[int]]]:
    """The object at the cursor, and the line of each item of its lists."""
    line, start, counter = cursor.line, cursor.offset, count(1)
    value: dict[str, Any] = {}
    lines: dict[str, list[int]] = {}
    size_error = InputError(
        f"{source.at(line)}: the object is over the limit of {MAX_OBJECT_CHARACTERS:,} characters or "
        f'{MAX_OBJECT_ITEMS:,} items. Save its records as JSON Lines (in pandas: orient="records", lines=True).'
    )

    def check_size() -> None:
        if cursor.offset - start > MAX_OBJECT_CHARACTERS or next(counter) > MAX_OBJECT_ITEMS:
            raise size_error

    for key in cursor.keys():  # noqa: SIM118
        if cursor.peek() == "[":
            value[key], lines[key] = [], []
            for item in cursor.items():
                value[key].append(item.value)
                lines[key].append(item.line)
                check_size()
        else:  # it may be a whole column
            value[key] = cursor.record(size_error if cursor.peek() == "{" else None).value
        check_size()
    return Record(line, value), lines


class _Cursor:
    """A position in a JSON text that is held in memory only a block at a time."""

    def __init__(self, text: TextIO, source: Source) -> None:
        self._text, self._source, self._blanks = text, source, BlankLimit(source)
        self._buffer, self._at, self._passed = "", 0, 0
        self.line = 1

    @property
    def offset(self) -> int:
        return self._passed + self._at

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            filler = _FILLER.match(self._buffer, self._at)
            if filler and filler.end() > self._at:
                line, size = self.line, filler.end() - self._at
                self._move_to(filler.end())
                self._blanks.add(self.line - line, size, self.line)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def items(self) -> Iterator[Record]:
        """The items of the array at the cursor."""
        return (self.record() for _ in self._entries("[", "]", "array"))

    def keys(self) -> Iterator[str]:
        """The keys of the object at the cursor. The caller reads the value after each."""
        for _ in self._entries("{", "}", "object"):
            if self.peek() != '"':
                raise self._expecting("a name in double quotes", "object")
            key = self.record().value
            if not self._take(":"):
                raise self._expecting("':'", "object")
            yield key

    def record(self, size_error: InputError | None = None) -> Record:
        """The value at the cursor. With `size_error`, the object limit applies, and that is raised past it."""
        self.peek()
        line, limit = self.line, MAX_OBJECT_CHARACTERS if size_error else MAX_RECORD_CHARACTERS
        value, end = self._decode(limit)
        if end - self._at > limit:
            raise size_error or too_large(self._source.at(line))
        if self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end) > MAX_DEPTH:
            check_depth(value, self._source.at(line))
        self._move_to(end)
        self._blanks.allow_more()
        return Record(line, value)

    def _entries(self, opening: str, closing: str, kind: str) -> Iterator[None]:
        self._take(opening)
        if self._take(closing):
            self._blanks.add(1, 2, self.line)
            return
        yield
        while self._take(","):
            yield
        if not self._take(closing):
            raise self._expecting(f"',' or '{closing}'", kind)

    def _expecting(self, what: str, kind: str) -> InputError:
        cause = f"expecting {what}" if self.peek() else f"the file ends inside the {kind}"
        return _malformed(self._source, self.line, ValueError(cause))

    def _take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def _decode(self, limit: int) -> tuple[Any, int]:
        """The value and its end. For one that goes on past `limit`, None and the end of what was read."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if is_truncated(error) and len(self._buffer) - self._at > limit:
                    return None, len(self._buffer)
                if not (is_truncated(error) and self._read_more(limit)):
                    self._move_to(error.pos)
                    raise _malformed(self._source, self.line, error) from None
            except (ValueError, RecursionError) as error:
                raise _malformed(self._source, self.line, error) from None
            else:
                may_be_cut = isinstance(value, int | float) and end > len(self._buffer) - 3  # by the block's edge
                if not may_be_cut or not self._read_more():
                    return value, end

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self, limit: int = MAX_RECORD_CHARACTERS) -> bool:
        unread = len(self._buffer) - self._at
        # Doubling keeps a long record linear.
        if more := self._text.read(max(_BLOCK_CHARACTERS, min(unread, limit - unread + 1))):
            self._passed += self._at
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def is_truncated(error: json.JSONDecodeError) -> bool:
    """An error at the very end of a text, or inside an open string, may only mean that the text is incomplete."""
    return error.pos > len(error.doc) - 16 or error.msg.startswith("Unterminated string")


def _malformed(source: Source, line: int, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(source.at(line))
    cause = str(getattr(error, "msg", error)).removesuffix(" at").removesuffix(" starting")
    return InputError(
        f"{source.at(line)}: this is not valid JSON ({cause}). Fix or remove that record; "
        "if the file is of another kind, say which with --format."
    )
