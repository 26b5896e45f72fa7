"""Opening a file as text, through its compression and its encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from byheart.data.records import MAX_RECORD_CHARACTERS, Source, too_large
from byheart.errors import InputError, first_line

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
_HEAD_BYTES = 1 << 16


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
        return stream.read(_HEAD_BYTES)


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
            while block := stream.read(_HEAD_BYTES):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        except UnicodeError:
            pass
    return line


def bounded_lines(text: TextIO, source: Source) -> Iterator[str]:
    """The lines of `text`, refusing one that is over the record limit before reading all of it."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(source.at(number))
        yield line
