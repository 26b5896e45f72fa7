"""A transformer pass over whole sequences, for scores at any of their positions.

It goes block by block, and through each block a few positions at a time. So it needs the keys and values of one
block only, and its memory is linear in the length. The last block runs only for the positions that are asked for.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from byheart.lm.backends.decoder import Enter, cache_bytes, first_entry, rotate
from byheart.lm.backends.families import Parts
from byheart.models.memory import batch_bytes

_CPU_STEP_ROWS = 1024  # tokens in one step, few enough for the activations to stay in cache
_ACCELERATOR_STEP_ROWS = 16_384
_LEAST_STEP_POSITIONS = 32  # attention is slow for fewer queries
_MOST_STEP_POSITIONS = 256  # a step's mask has a row for each
_CPU_CACHE_BYTES = 320 << 20


class Reader:
    def __init__(self, parts: Parts, tokens: Tensor, known: Enter | None = None, first: int | None = None) -> None:
        """Read the `first` positions of `tokens` (batch, positions), which may be padded on the right.

        The rest of a sequence is read once it is asked for, if the keys and values of all blocks fit in memory.
        """
        self._parts, self._tokens, self._known, (count, length) = parts, tokens, known, tokens.shape
        self._rotation = parts.rotation(length) if parts.rotation else None
        self._places = torch.arange(length, device=tokens.device)
        room = _CPU_CACHE_BYTES if tokens.device.type == "cpu" else batch_bytes(tokens.device)
        self._first = first if first and first < length and count * cache_bytes(parts, length) <= room else length
        self._is_whole = torch.full((count,), self._first == length)
        self._is_final = torch.zeros(count, length, dtype=torch.bool)  # where `_stream` has become the final state
        like, shape = parts.head_rows, (2, count, parts.key_heads, length, parts.head_width)
        last = like.new_zeros(shape)  # masking what is unread would not hide a NaN there
        self._caches = [like.new_empty(shape) if self._first < length else last for _ in parts.blocks[1:]] + [last]
        rest = 0, 0, 0, length - self._first
        self._stream, self._queries = (pad(each, rest) for each in self._read(slice(None), 0, self._first))

    def states(self, wanted: Tensor) -> Tensor:
        """The final states (count, width), in reading order, at the positions of a mask that is on the CPU."""
        device = self._places.device
        if (unread := wanted[:, self._first :].any(1) & ~self._is_whole).any():
            rest = unread.nonzero()[:, 0].to(device), slice(self._first, None)
            self._stream[rest], self._queries[rest] = self._read(rest[0], self._first, len(self._places))
            self._is_whole |= unread
        if (new := wanted & ~self._is_final).any():
            self._run_last_block(new)
            self._is_final |= new
        return self._stream[wanted.to(device)]

    def _run_last_block(self, wanted: Tensor) -> None:
        last, device, counts = len(self._parts.blocks) - 1, self._places.device, wanted.sum(1)
        is_real = torch.arange(int(counts.max())) < counts[:, None]
        places = torch.zeros(is_real.shape, dtype=torch.long)
        places[is_real] = wanted.nonzero()[:, 1]
        rows, step = torch.arange(len(wanted), device=device)[:, None], _step(self._tokens)
        for some, real in zip(places.split(step, 1), is_real.split(step, 1), strict=True):
            at, kept, cache = some.to(device), real.to(device), self._caches[last][:, :, :, : int(some.max()) + 1]
            attended = self._attend(last, self._queries[rows, at], at, cache)[kept]
            chosen = rows.expand_as(at)[kept], at[kept]
            self._stream[chosen] = self._parts.final_norm(self._finish(last, self._stream[chosen], attended))

    def _read(self, rows: slice | Tensor, begin: int, stop: int) -> tuple[Tensor, Tensor]:
        """Fill in the caches at these positions, and return the last block's stream and queries there."""
        parts, tokens = self._parts, self._tokens[rows]
        steps = -(-(stop - begin) // _step(tokens))
        edges = [begin + (stop - begin) * step // steps for step in range(steps + 1)]
        streams, last_queries = dict[int, Tensor](), []
        for number, (block, cache) in enumerate(zip(parts.blocks, self._caches, strict=True)):
            for start, end in pairwise(edges):
                if number:
                    stream, queries, keys, values = streams[start], *block.project(streams[start])
                elif self._known:
                    stream, queries, keys, values = self._known(tokens[:, start:end])
                else:
                    stream, queries, keys, values = first_entry(parts, tokens[:, start:end], start)
                cache[0][rows, :, start:end] = rotate(keys, self._rotation, end).transpose(1, 2)
                cache[1][rows, :, start:end] = values.transpose(1, 2)
                queries = rotate(queries, self._rotation, end).flatten(2)
                if number < len(parts.blocks) - 1:
                    attended = self._attend(number, queries, self._places[None, start:end], cache[:, rows, :, :end])
                    stream = self._finish(number, stream, attended)
                else:
                    last_queries.append(queries)
                streams[start] = stream
        return torch.cat(list(streams.values()), 1), torch.cat(last_queries, 1)

    def _attend(self, number: int, queries: Tensor, places: Tensor, cache: Tensor) -> Tensor:
        """For `queries` (batch, tokens, width) at `places` (batch or 1, tokens), which are all within `cache`."""
        # The heads that share keys go as more queries of one head, which every device has a lean kernel for.
        grouped = queries.unflatten(2, (self._parts.key_heads, -1, self._parts.head_width)).permute(0, 2, 3, 1, 4)
        visible = (self._places[: cache.shape[3]] <= places[:, None, :, None]).repeat(1, 1, grouped.shape[2], 1)
        attended = scaled_dot_product_attention(
            grouped.flatten(2, 3), cache[0], cache[1], attn_mask=visible, scale=self._parts.blocks[number].scale
        )
        return attended.unflatten(2, grouped.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(2)

    def _finish(self, number: int, stream: Tensor, attended: Tensor) -> Tensor:
        """What a block does after attention. The MLP of a parallel first block is in its entry."""
        block = self._parts.blocks[number]
        if number and block.parallel:
            stream = block.feed_forward(stream).add_(stream)
        stream = block.merge(attended).add_(stream)
        return stream if block.parallel else block.feed_forward(stream).add_(stream)


def _step(tokens: Tensor) -> int:
    """How many positions of this batch go through a block at once."""
    rows = _CPU_STEP_ROWS if tokens.device.type == "cpu" else _ACCELERATOR_STEP_ROWS
    return min(max(rows // len(tokens), _LEAST_STEP_POSITIONS), _MOST_STEP_POSITIONS)
