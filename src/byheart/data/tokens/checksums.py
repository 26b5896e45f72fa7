"""Checksums of files, which detect a change that their stamps miss."""

import zlib
from collections.abc import Iterator
from pathlib import Path

_BLOCK_BYTES = 1 << 22


def blocks_of(path: str | Path, size: int | None = None) -> Iterator[bytes]:
    """A file's first `size` bytes, or all."""
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES if size is None else min(_BLOCK_BYTES, size - file.tell())):
            yield block


def checksum(path: str | Path, size: int | None = None) -> int:
    """The CRC-32, which an interrupted writer can extend."""
    value = 0
    for block in blocks_of(path, size):
        value = zlib.crc32(block, value)
    return value
