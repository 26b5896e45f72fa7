"""Near matches: output that is a few characters from a training text, and much further from the others."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cache

from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

_SHORTEST = 6
_NEIGHBOURS = 50  # on each side, among the texts sorted by their beginnings and by their ends
_TIMES_NEARER = 3
_SLACK = 4  # characters by which an alignment's ends may move to reach a word's edge


class NearMatcher:
    """For a set of `texts`, of which one in `characters` may be wrong.

    Texts of one layout resemble each other, so a model that has learned only the layout comes near to all of them. A
    text's nearest neighbour shows how near that is.
    """

    def __init__(self, texts: Iterable[str], characters: int) -> None:
        self._texts, self._characters = set(texts), characters
        self._sorted = {step: sorted(text[::step] for text in self._texts) for step in (1, -1)}
        self._allowed = cache(self._allowed_edits)

    def within(self, text: str, output: str) -> str | None:
        """The part of `output` that is a near match of `text`, if there is one."""
        if len(text) < _SHORTEST or not (found := fuzz.partial_ratio_alignment(text, output, score_cutoff=60)):
            return None
        starts = [at for at in _around(found.dest_start, output) if not output[at : at + 1].isspace()]
        ends = [at for at in _around(found.dest_end, output) if not output[at - 1 : at].isspace()]
        pieces = [output[start:end] for start in starts for end in ends]
        best = min(pieces, key=lambda piece: (Levenshtein.distance(text, piece), len(piece)), default="")
        return best if self.is_near(text, best) else None

    def is_near(self, text: str, output: str) -> bool:
        edits = Levenshtein.distance(text, output, score_cutoff=self._most_edits(text))
        return output not in self._texts and 0 < edits <= self._most_edits(text) and edits <= self._allowed(text)

    def _most_edits(self, text: str) -> int:
        """An address's domain is easy to guess."""
        own = text if " " in text else text.partition("@")[0]
        return max(1, len(own) // self._characters)

    def _allowed_edits(self, text: str) -> int:
        nearest = _TIMES_NEARER * self._most_edits(text)
        for step, ordered in self._sorted.items():
            at = bisect_left(ordered, own := text[::step])
            for other in ordered[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]:
                if other != own:
                    nearest = min(nearest, Levenshtein.distance(own, other, score_cutoff=nearest))
        return nearest // _TIMES_NEARER


def _around(place: int, text: str) -> list[int]:
    """The places near this one that cut no word."""
    near = range(max(place - _SLACK, 0), min(place + _SLACK, len(text)) + 1)
    return [at for at in near if not (0 < at < len(text) and text[at - 1 : at + 1].isalnum() and text[at].isascii())]
