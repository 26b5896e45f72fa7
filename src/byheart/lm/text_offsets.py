"""Which characters of a decoded text belong to which tokens."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from byheart.data.tokenizer import decode

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_STEP_TOKENS = 32
_CHARACTER_TOKENS = 4  # the most that one character is cut into


class TextOffsets:
    """The `text` of some ids. A look-up decodes only the few tokens since the last anchor before its place."""

    def __init__(self, tokenizer: Any, ids: NDArray[Any]) -> None:
        self._tokenizer, self._ids = tokenizer, ids
        self.text = decode(tokenizer, ids)

    def characters(self, tokens: int) -> int:
        """How many whole characters the first `tokens` spell out."""
        if tokens == len(self._ids):
            return len(self.text)
        anchors, counts = self._anchors
        number, most = bisect_right(anchors, tokens) - 1, 0
        # Some decoders garble a whole run of bytes that ends inside a character, so shorter ones are tried too.
        for end in range(tokens, max(anchors[number], tokens - _CHARACTER_TOKENS), -1):
            piece = self._after(anchors, number, end)
            most = max(most, len(piece.rstrip(_BROKEN)))
            if not piece.endswith(_BROKEN):
                break
        return counts[number] + most

    def span(self, start: int, end: int) -> tuple[int, int]:
        """The tokens that hold the characters from `start` to `end`."""
        (anchors, counts), edges = self._anchors, range(len(self._ids) + 1)
        low, above = anchors[bisect_right(counts, start) - 1], bisect_left(counts, end)
        high = anchors[above] if above < len(anchors) else len(self._ids)
        first = bisect_right(edges, start, low, high, key=self.characters) - 1
        last = bisect_left(edges, end, first + 1, high, key=self.characters)
        while first > 0 and not self.text[start].isascii() and self.characters(first - 1) == start:
            first -= 1  # the earlier bytes of its first character
        return first, last

    @cached_property
    def _anchors(self) -> tuple[list[int], list[int]]:
        """Numbers of tokens that end with a whole character, and the characters that each spells out."""
        anchors, counts = [0], [0]
        for near in range(_STEP_TOKENS, len(self._ids) - _CHARACTER_TOKENS, _STEP_TOKENS):
            for end in range(near, near + _CHARACTER_TOKENS):
                piece = self._after(anchors, len(anchors) - 1, end)
                if piece and self.text.startswith(piece, counts[-1]):
                    anchors.append(end)
                    counts.append(counts[-1] + len(piece))
                    break
        return anchors, counts

    def _after(self, anchors: list[int], number: int, end: int) -> str:
        """The text from an anchor to `end`. Decoding begins an anchor earlier, or it could lose a leading space."""
        since, anchor = anchors[max(number - 1, 0)], anchors[number]
        skipped = len(decode(self._tokenizer, self._ids[since:anchor])) if anchor else 0
        return decode(self._tokenizer, self._ids[since:end])[skipped:]
