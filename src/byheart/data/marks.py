"""Token ids with their loss mask and their answer spans."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]


@dataclass(frozen=True)
class Marked:
    ids: NDArray[Any]
    untrained: list[Span] = field(default_factory=list)  # left out of the loss
    answers: list[Span] = field(default_factory=list)  # an empty range is an answer that has no token
    assumed: list[Span] = field(default_factory=list)  # spans of `untrained` that no mask states: a default
    # Rows of (fork, start), in order. The tokens from `start` to the next branch follow the first `fork` tokens.
    # A branch holds a turn as it is rendered when it is the last, where the whole chat leaves some of it out.
    branches: list[Span] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    def between(self, start: int, end: int) -> "Marked":
        """A slice of the tokens, with the spans that overlap it clipped and shifted."""

        def moved(spans: list[Span]) -> list[Span]:
            inside = [(a, b) for a, b in spans if a < end and (b > start or a == b)]
            return [(max(a - start, 0), max(min(b, end) - start, 0)) for a, b in inside]

        branches = [(fork - start, first - start) for fork, first in self.branches if first < end]
        return Marked(self.ids[start:end], moved(self.untrained), moved(self.answers), moved(self.assumed), branches)

    def with_branches(self, branches: list[tuple[int, "Marked"]]) -> "Marked":
        """Append branches, each given as its fork and its tokens."""
        if not branches:
            return self
        whole = Marked(np.concatenate([self.ids, *(branch.ids for _, branch in branches)]))
        at = 0
        for fork, piece in [(0, self), *branches]:
            for kind in ("untrained", "answers", "assumed"):
                getattr(whole, kind).extend((at + a, at + b) for a, b in getattr(piece, kind))
            if at:
                whole.branches.append((fork, at))
            at += len(piece)
        return whole

    def tobytes(self) -> bytes:
        return self.ids.tobytes() + json.dumps([self.untrained, self.answers]).encode()


def runs_of(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def with_loss_mask(ids: NDArray[Any], trained: NDArray[np.bool_]) -> NDArray[Any] | Marked:
    """Each trained run after a prompt is an answer. Some trainers mask only the first token, which is not a prompt."""
    if trained.all():
        return ids
    return Marked(ids, runs_of(~trained), [run for run in runs_of(trained) if run[0] > 1])
