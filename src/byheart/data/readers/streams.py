"""Opening a file as text, through its compression and its encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from byheart.data.records import MAX_RECORD_CHARACTERS, Source, too_large
from byheart.errors import InputError, first_line

MAX_BLANK_LINES = 2_000_000  # a spreadsheet may export all its 1,048,576 rows
MAX_BLANK_CHARACTERS = 100_000_000

_BLANK_LINE = re.compile(r'[\s\ufeff,;|"\[\]]*+')
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.CompressedInputStream(path.open("rb"), "zstd"),
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_BYTE_ORDER_MARKS = {  # UTF-32's come first because they begin with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
HEAD_BYTES = 1 << 16


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's decompressed bytes. A failure to read them becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            start = file.read(10)
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        with opener(path) if opener else path.open("rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise InputError(f"Cannot read {path}: {first_line(error)}. Check its permissions.") from error
        raise InputError(f"{path} is cut short or damaged ({first_line(error)}). Copy it again.") from error


def head(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(HEAD_BYTES)


def encoding_of(start: bytes, given: str | None) -> str:
    """The encoding of a file that begins with `start`. A byte-order mark outranks the user's word."""
    marked = (name for marks, name in _BYTE_ORDER_MARKS.items() if start.startswith(marks))
    return next(marked, given or "utf-8")


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    encoding = encoding_of(head(path), encoding)
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding, newline=newline)
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {_undecodable_line(path, encoding)}: this is not {encoding.upper()} text. "
            "Save the file as UTF-8, or name its encoding, such as --encoding cp1252."
        ) from error


def _undecodable_line(path: Path, encoding: str) -> int:
    # Text is decoded in blocks, so the reader that failed does not know its line.
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as stream:
        try:
            while block := stream.read(HEAD_BYTES):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:
            pass
    return line


class Blanks:
    """Counts what holds no record. A small compressed file can hold hours of it, with no progress to show."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lines = self._characters = 0

    def add(self, lines: int, characters: int, line: int) -> None:
        self._lines += lines
        self._characters += characters
        if self._lines > MAX_BLANK_LINES or self._characters > MAX_BLANK_CHARACTERS:
            raise InputError(
                f"{self._source.at(line)}: the blank lines or spaces up to here are over the limit of "
                f"{MAX_BLANK_LINES:,} lines or {MAX_BLANK_CHARACTERS:,} characters in a row. Remove them."
            )

    def allow_more(self) -> None:
        """After a record. It does not end the run, or one record in a million lines would lift the limit."""
        if self._lines or self._characters:
            self._lines, self._characters = max(self._lines - 100, 0), max(self._characters - 10_000, 0)


def bounded_lines(text: TextIO, source: Source) -> Iterator[str]:
    """The lines of `text`, refusing one that is over the record limit before reading all of it, and endless blanks."""
    blanks = Blanks(source)
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(source.at(number))
        if _BLANK_LINE.fullmatch(line):
            blanks.add(1, len(line), number)
        else:
            blanks.allow_more()
        yield line
