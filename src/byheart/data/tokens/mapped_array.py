"""Memory-mapped pieces of token files, read as one array without being copied into one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CHUNK_TOKENS = 1 << 22


class Concatenated:
    """A read-only concatenation of arrays, indexed by slices and by arrays of positions."""

    def __init__(self, pieces: Sequence[Array]) -> None:
        self.pieces = pieces
        self.edges = np.cumsum([0, *map(len, pieces)])
        common = np.result_type(*{piece.dtype for piece in pieces})
        self.dtype = common if common.kind in "iu" else np.dtype(np.int64)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def placed_pieces(self) -> Iterator[tuple[int, Array]]:
        """The position of each piece's first token, and the piece."""
        return zip(self.edges.tolist(), self.pieces, strict=False)

    def __getitem__(self, where: Any) -> Array:
        if isinstance(where, slice):
            start, stop, _ = where.indices(len(self))
            first, last = np.searchsorted(self.edges, [start, stop - 1], "right") - 1
            numbers = range(first, last + 1) if stop > start else ()
            parts = [self.pieces[at][max(start - self.edges[at], 0) : stop - self.edges[at]] for at in numbers]
            if len(parts) == 1:
                return parts[0].astype(self.dtype, copy=False)
            return np.concatenate([np.empty(0, self.dtype), *parts], dtype=self.dtype, casting="unsafe")
        flat = np.ravel(where)
        owners, result = np.searchsorted(self.edges, flat, "right") - 1, np.empty(len(flat), self.dtype)
        order = np.argsort(owners, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if len(flat) else ():
            result[positions] = self.pieces[owners[positions[0]]][flat[positions] - self.edges[owners[positions[0]]]]
        return result.reshape(np.shape(where))


Tokens = Array | Concatenated


def join(pieces: Sequence[Array]) -> Tokens:
    filled = [piece for piece in pieces if len(piece)]
    return Concatenated(filled) if len(filled) > 1 else filled[0] if filled else np.empty(0, np.uint16)


def chunks_of(tokens: Tokens) -> Iterator[tuple[int, Array]]:
    """Chunks that fit in memory, each with the position of its first token."""
    for first, piece in tokens.placed_pieces() if isinstance(tokens, Concatenated) else [(0, tokens)]:
        for start in range(0, len(piece), _CHUNK_TOKENS):
            yield first + start, piece[start : start + _CHUNK_TOKENS]


def largest_id(tokens: Tokens) -> int:
    return max((int(chunk.max()) for _, chunk in chunks_of(tokens)), default=0)


def map_bytes(ranges: Sequence[tuple[str, int, int]], dtype: str) -> list[Array]:
    """The tokens in these ranges of files (path, offset, bytes), joined as plain bytes: a token may span two."""
    files, pieces, width = dict[str, Array](), [], np.dtype(dtype).itemsize
    left = b""
    for path, offset, size in (each for each in ranges if each[2]):
        if path not in files:
            files[path] = np.asarray(np.memmap(path, np.uint8, "r"))
        raw = files[path][offset : offset + size]
        if left:
            left, raw = left + raw[: width - len(left)].tobytes(), raw[width - len(left) :]
            if len(left) < width:
                continue
            pieces.append(np.frombuffer(left, dtype))
        whole = len(raw) - len(raw) % width
        pieces.append(raw[:whole].view(dtype))
        left = raw[whole:].tobytes()
    return pieces
