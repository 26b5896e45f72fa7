"""A transformer pass over whole sequences, for scores at any of their positions.

It goes block by block, and through each block a few positions at a time. So it holds the keys and values of one
block only, and its memory is linear in the length. The last block runs only for the positions that are asked for.
"""

import torch
from torch import Tensor

from byheart.lm.backends.decoder import Enter, first_entry, rotate
from byheart.lm.backends.families import Parts

_CPU_STEP_ROWS = 512  # tokens in one step, few enough for the activations to stay in cache
_ACCELERATOR_STEP_ROWS = 16_384
_LEAST_STEP_POSITIONS = 32  # attention is slow for fewer queries
_MOST_STEP_POSITIONS = 512  # a step's mask has a row for each


class Reader:
    def __init__(self, parts: Parts, tokens: Tensor, known: Enter | None = None) -> None:
        """Read `tokens` (batch, positions), which may be padded on the right."""
        self._parts, (count, length) = parts, tokens.shape
        rows = _CPU_STEP_ROWS if tokens.device.type == "cpu" else _ACCELERATOR_STEP_ROWS
        self._step = min(max(rows // count, _LEAST_STEP_POSITIONS), _MOST_STEP_POSITIONS)
        self._places = torch.arange(length, device=tokens.device)
        self._cache = parts.head_rows.new_empty(2, count, parts.key_heads, length, parts.head_width)
        rotation, steps = parts.rotation(length) if parts.rotation else None, -(-length // self._step)
        pieces = list(zip(tokens.tensor_split(steps, 1), self._places.tensor_split(steps), strict=True))
        streams, last_queries = dict[int, Tensor](), []
        for number, block in enumerate(parts.blocks):
            end = 0
            for ids, places in pieces:
                start, end = end, end + len(places)
                if number:
                    stream, queries, keys, values = streams[start], *block.project(streams[start])
                else:
                    stream, queries, keys, values = known(ids) if known else first_entry(parts, ids, start)
                self._cache[0, :, :, start:end] = rotate(keys, rotation, end).transpose(1, 2)
                self._cache[1, :, :, start:end] = values.transpose(1, 2)
                queries = rotate(queries, rotation, end)
                if number < len(parts.blocks) - 1:
                    stream = self._finish(number, stream, self._attend(number, queries, places[None], end))
                else:
                    last_queries.append(queries)
                streams[start] = stream
        self._stream, self._queries = torch.cat(list(streams.values()), 1), torch.cat(last_queries, 1)

    def states(self, wanted: Tensor) -> Tensor:
        """The final states (count, width), in reading order, at the positions of a mask that is on the CPU."""
        last, device, counts = len(self._parts.blocks) - 1, self._places.device, wanted.sum(1)
        is_real = torch.arange(int(counts.max())) < counts[:, None]
        places, numbers = torch.zeros(2, *is_real.shape, dtype=torch.long)
        places[is_real], numbers[is_real] = wanted.nonzero()[:, 1], torch.arange(int(counts.sum()))
        states = self._stream.new_empty(int(counts.sum()), self._stream.shape[2])
        rows = torch.arange(len(wanted), device=device)[:, None]
        for some, real, into in zip(*(each.split(self._step, 1) for each in (places, is_real, numbers)), strict=True):
            at, kept = some.to(device), real.to(device)
            attended = self._attend(last, self._queries[rows, at], at, int(some.max()) + 1)
            stream = self._finish(last, self._stream[rows, at][kept], attended[kept])
            states[into[real].to(device)] = self._parts.final_norm(stream)
        return states

    def _attend(self, number: int, queries: Tensor, places: Tensor, end: int) -> Tensor:
        """For `queries` (batch, tokens, heads, width) at `places` (batch or 1, tokens), which are all before `end`."""
        # The heads that share keys go as more queries of one head, which every device has a lean kernel for.
        grouped = queries.unflatten(2, (self._parts.key_heads, -1)).permute(0, 2, 3, 1, 4)
        visible = (self._places[:end] <= places[:, None, :, None]).repeat(1, 1, grouped.shape[2], 1)
        keys, values = self._cache[:, :, :, :end]
        attended = torch.nn.functional.scaled_dot_product_attention(
            grouped.flatten(2, 3), keys, values, attn_mask=visible, scale=self._parts.blocks[number].scale
        )
        return attended.unflatten(2, grouped.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(2)

    def _finish(self, number: int, stream: Tensor, attended: Tensor) -> Tensor:
        """What a block does after attention. The MLP of a parallel first block is in its entry."""
        block = self._parts.blocks[number]
        if number and block.parallel:
            stream = block.feed_forward(stream).add_(stream)
        stream = block.merge(attended).add_(stream)
        return stream if block.parallel else block.feed_forward(stream).add_(stream)
