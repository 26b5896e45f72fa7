"""Finding the runs of n or more greedy tokens from the scores of few tokens.

Such a run holds one of every n-th token. Those are probed first, and then ever more in the gaps between known misses
that are still long enough.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byheart.data.marks import runs_of

_LAST_CHANCE_DIVISOR = 8

Mask = NDArray[np.bool_]  # (sequences, tokens)
FindMisses = Callable[[Mask], NDArray[np.bool_]]  # which tokens of the mask are surely not greedy, in reading order


class Sought(NamedTuple):
    """A span of a batch, and the least length of the runs that are sought in it."""

    row: int
    start: int
    end: int
    run: int

    @property
    def last_chance(self) -> slice:
        """The first few tokens of the last run that fits. After a miss among them, the rest need not even be read."""
        if not self.run:
            return slice(self.end, self.end)
        return slice(self.end - self.run, self.end - self.run + self.run // _LAST_CHANCE_DIVISOR + 1)


class RunSearch:
    def __init__(self, spans: list[Sought], scored: Mask, misses: Mask) -> None:
        """`misses` are those among the tokens that are already `scored`."""
        self._spans, self._scored, self._misses = spans, scored, misses

    def close_ends(self, find_misses: FindMisses) -> None:
        probes = np.zeros_like(self._misses)
        for span in self._spans:
            probes[span.row, span.last_chance] = True
        self._misses[probes] |= find_misses(probes)

    def narrow(self, find_misses: FindMisses, halvings: range | None = None) -> None:
        """Probe the gaps at the run's length halved this many times each; by default, down to every token."""
        probed = self._scored.copy()
        for halving in halvings or range(max(span.run for span in self._spans).bit_length()):
            probes = np.zeros_like(probed)
            for span, start, end in self._gaps():
                stride = max(span.run >> halving, 1)
                probes[span.row, start + stride - 1 : end : stride] = True
            probes &= ~probed
            if probes.any():
                self._misses[probes] = find_misses(probes)
                probed |= probes

    def candidates(self) -> Mask:
        """The tokens that may still be in a run, or next to one."""
        mask = np.zeros_like(self._misses)
        for span, start, end in self._gaps():
            mask[span.row, max(start - 1, span.start) : min(end + 1, span.end)] = True
        return mask

    def _gaps(self) -> Iterator[tuple[Sought, int, int]]:
        for span in self._spans:
            for start, end in runs_of(~self._misses[span.row, span.start : span.end]):
                if end - start >= span.run:
                    yield span, span.start + start, span.start + end
