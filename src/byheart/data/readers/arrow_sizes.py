"""The size that a compressed Arrow batch declares, which pyarrow allocates without a limit and does not expose.

The metadata is FlatBuffers, and the field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 1, 2, 3
_FOOTER_BLOCKS = (2, 3)  # dictionaries and record batches


def file_messages(file: Any) -> Iterator[Any]:
    """The messages that the footer of an IPC file lists."""
    footer = file[: file.size - 10]  # its length and the magic bytes follow it
    footer = footer[footer.size - _read("i", file, footer.size) :]
    for number in _FOOTER_BLOCKS:
        for offset, _, _ in _structs(footer, _field(footer, _read("I", footer, 0), number), "<qi4xq"):
            yield pa.ipc.read_message(file[offset:])


def decompressed_bytes(message: Any) -> int:
    """0 for a message that is not compressed. Each compressed buffer begins with its decompressed size."""
    data, body = message.metadata, message.body
    batch = _field(data, _read("I", data, 0), _MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = _field(data, batch, _DICTIONARY_DATA)
    if message.type == "schema" or not _field(data, batch, _BATCH_COMPRESSION):
        return 0
    buffers = _structs(data, _field(data, batch, _BATCH_BUFFERS), "<qq")
    return sum(max(_read("q", body, offset), 0) for offset, size in buffers if size)


def _read(code: str, data: Any, at: int) -> int:
    return struct.unpack_from("<" + code, data, at)[0]


def _field(data: Any, table: int, number: int) -> int:
    """The position of the table or vector in a field of `table`, or 0 if the field is absent."""
    vtable, entry = table - _read("i", data, table), 4 + 2 * number
    offset = _read("H", data, vtable + entry) if entry < _read("H", data, vtable) else 0
    return table + offset + _read("I", data, table + offset) if offset else 0


def _structs(data: Any, vector: int, layout: str) -> Iterator[tuple[int, ...]]:
    for index in range(_read("I", data, vector) if vector else 0):
        yield struct.unpack_from(layout, data, vector + 4 + index * struct.calcsize(layout))
