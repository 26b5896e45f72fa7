"""How unlikely each word of a text is, in bits: to the base model, or else by its spelling."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.lm.values.words import Shape, Word

_ROUND = re.compile(r"00+$")
_DIGIT_BITS = 3.3
_LETTER_BITS = 3.0  # of a name; a word of the language has about 2, and a random letter 4.7
_CODE_LETTER_BITS = 4.0
_LAYOUT_BITS = 1.0  # for each hyphen, dot or slash in a code
_FOREIGN_BITS = 3.5  # for each character. A base that pays more does not know the language, and finds every word odd
_RANKED_VOCABULARY = 4096  # a smaller one is mostly single characters, whose ids say nothing about a word


def spelling_bits(text: str) -> float:
    digits, letters = sum(map(str.isdigit, _ROUND.sub("0", text))), sum(map(str.isalpha, text))
    return _DIGIT_BITS * digits + (_CODE_LETTER_BITS if digits else _LETTER_BITS) * letters


def word_tokens(words: list[Word], edges: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first token of each word, and the one after its last. Token i ends at the character `edges[i + 1]`."""
    starts, ends = np.array([(word.start, word.end) for word in words], np.int64).reshape(-1, 2).T
    return np.stack([edges.searchsorted(starts, "right") - 1, edges.searchsorted(ends)], 1)


def set_bits(words: list[Word], spans: Any, ids: Any, base_bits: Any | None, vocabulary: int) -> None:
    """From each word's `spans` of tokens.

    Tokenizers number their tokens from the most frequent on, so by Zipf's law a token costs about the logarithm of
    its id. That is all there is without a base model, and for a word that the base can copy from its prompt.
    """
    ranks, seen, used = np.log2(ids + 2.0), set[str](), 0
    is_foreign = base_bits is not None and bool(words) and base_bits.sum() > _FOREIGN_BITS * words[-1].end
    for word, (first, end) in zip(words, spans.tolist(), strict=True):
        first, used = max(first, used), end  # a token that holds two words counts for the first
        word.bits_alone = spelling_bits(word.text)
        if vocabulary >= _RANKED_VOCABULARY and word.shape is not Shape.CODED:
            word.bits_alone = min(word.bits_alone, float(ranks[first:end].sum()))
        if base_bits is not None:
            word.bits = float(base_bits[first:end].sum())
            if is_foreign:
                word.bits = min(word.bits, word.bits_alone)
            elif word.shape is Shape.CODED:  # a number that the base did not expect is still only its digits
                word.bits = min(word.bits, word.bits_alone + _LAYOUT_BITS * (word.pieces - 1))
        elif word.text not in seen:
            word.bits = word.bits_alone
        seen.add(word.text)
