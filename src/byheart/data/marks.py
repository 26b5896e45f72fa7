"""Token ids with what training made of them: the loss mask and the answers."""

import json
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]


@dataclass(frozen=True)
class Marked:
    ids: NDArray[np.int64]
    untrained: list[Span] = field(default_factory=list)  # left out of the loss
    answers: list[Span] = field(default_factory=list)  # an empty range is an answer that has no token
    assumed: list[Span] = field(default_factory=list)  # those of `untrained` that are our guess: no mask says so
    # Rows of (fork, start), in order. The tokens from `start` to the next branch follow the first `fork` tokens.
    # A branch holds a turn as it is rendered when it is the last, where the whole chat leaves some of it out.
    branches: list[Span] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    def tobytes(self) -> bytes:
        return self.ids.tobytes() + json.dumps([self.untrained, self.answers]).encode()


def runs_of(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
