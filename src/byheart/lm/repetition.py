"""Whether a text is a template: something repeated, or something counted up or down.

The text is cut into items, in several ways because "1.10", "-3" and "0a" each have more than one
reading. For a period p, an item is *explained* when it equals the item p places before it, or continues an
arithmetic progression of at least three such items. The text is a template when one stretch of explained
items covers most of it. Prashanth et al. (arXiv 2406.17746) ask for the whole text, in whole numbers.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from byheart.compiling import compiled
from byheart.errors import InputError

Template = Literal["repeating", "incrementing"]

_COVERAGE = 2 / 3  # of the items, by the best stretch after its penalties
_PENALTY = 4.0  # explained items that one stray item cancels, or a whole cycle if that is more
_LONGEST_PERIOD = 512  # keeps the search linear in the length of a long text
_EXACT_DIGITS = 15  # a float holds no more, so a longer number counts by its last digits


def _ordinals(*series: str) -> dict[str, float]:
    return {word: float(rank) for words in series for rank, word in enumerate(words.split(), 1)}


_WORDS = _ordinals(
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty",
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth",
    "monday tuesday wednesday thursday friday saturday sunday",
    "jan feb mar apr may jun jul aug sep oct nov dec",
    "january february march april may june july august september october november december",
)
_UNITS = ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"]
_TENS = ["", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc"]
_ROMAN = _ordinals(" ".join(tens + units for tens in _TENS for units in _UNITS))

_PLAIN = re.compile(r"[0-9]+|[^\W0-9_]+|\S")
_WRITTEN = re.compile(r"0[xX][0-9a-fA-F]+|0[bB][01]+\b|(?:(?<!\w)-)?[0-9]+(?:\.[0-9]+)?|[^\W0-9_]+|\S")
_BARE_HEX = re.compile(r"[0-9a-fA-F]+|[^\W0-9a-fA-F_]+|\S")


def _plain_value(item: str) -> float:
    if "0" <= item[0] <= "9":
        return float(item[-_EXACT_DIGITS:])
    if len(item) == 1:
        return float(ord(item)) if item.isalpha() else math.nan
    return _WORDS.get(item.lower(), math.nan)


def _written_value(item: str) -> float:
    if not "0" <= item[item[0] == "-" and len(item) > 1] <= "9" or len(item) > _EXACT_DIGITS:
        return math.nan
    return float(int(item, 0) if item[:2].lower() in ("0x", "0b") else item)


def _hex_value(item: str) -> float:
    return float(int(item[-12:], 16)) if item[0] in "0123456789abcdefABCDEF" else math.nan


def _roman_value(item: str) -> float:
    return _ROMAN.get(item.lower()) or _plain_value(item)


# Each reading: a sign that it is worth trying, how to cut the text, and an item's value (NaN for none).
_READINGS: list[tuple[re.Pattern[str], re.Pattern[str], Callable[[str], float]]] = [
    (re.compile(""), _PLAIN, _plain_value),
    (re.compile(r"0[xXbB]|-[0-9]|[0-9]\.[0-9]"), _WRITTEN, _written_value),
    (re.compile(r"[0-9][a-fA-F]\b|[a-fA-F][0-9]"), _BARE_HEX, _hex_value),
    (re.compile(r"\b[xl]*(?:v?ii|iv|ix)i?\b", re.IGNORECASE), _PLAIN, _roman_value),
]


def detect_template(text: str) -> Template | None:
    """The kind of pattern that fills most of `text`: "incrementing", "repeating" or None.

    A lead-in and a few stray items are allowed. Whole numbers, decimals, signed numbers, hex, letters,
    Roman numerals and the English names of small numbers, days and months can all be counted.
    """
    if not isinstance(text, str):
        raise InputError(f"detect_template takes one string, not {type(text).__name__}.")
    repeats = False
    for sign, pattern, value_of in _READINGS:
        if not sign.search(text):
            continue
        numbers: dict[str, int] = {}
        items = np.array([numbers.setdefault(item, len(numbers)) for item in pattern.findall(text)], int)
        values = np.array([value_of(item) for item in numbers], float)[items]
        coverage, steps = _best_stretch(items, values, _PENALTY)
        if coverage >= _COVERAGE:
            if steps:
                return "incrementing"
            repeats = True
    # Characters catch what has no item boundaries ("ababab") and what is all white space. Runs of it are
    # shortened first, or one deep indent would make any line of code a template.
    characters = re.sub(r"(\s)\1+", r"\1", text) if text.strip() else text
    return "repeating" if repeats or is_repeating(list(map(ord, characters))) else None


def is_repeating(items: Sequence[int] | NDArray[np.integer]) -> bool:
    """Whether one repeated cycle fills most of `items`, which may be token ids."""
    return _best_stretch(np.asarray(items, np.int64), np.full(len(items), np.nan), np.inf)[0] >= _COVERAGE


@compiled(inline="always")
def _progresses(values: NDArray[np.float64], last: int, period: int) -> bool:
    """Whether the item at `last` ends three that are equal, non-zero steps apart."""
    if last < 2 * period or last >= len(values):
        return False
    step, before = values[last] - values[last - period], values[last - period] - values[last - 2 * period]
    return step != 0 and abs(step - before) <= 1e-6 * abs(step)


@compiled()
def _best_stretch(items: NDArray[np.int64], values: NDArray[np.float64], penalty: float) -> tuple[float, bool]:
    """The share of `items` that the best periodic stretch covers, and whether it counts or only repeats.

    A share under `_COVERAGE` may come out lower than it is.
    """
    best, best_counts = 0.0, False
    for period in range(1, min(len(items) // 2, _LONGEST_PERIOD) + 1):
        score, steps, strays = 0.0, 0, 0
        for at in range(period, len(items)):
            if score + period + len(items) - at < _COVERAGE * len(items) - 1:
                break  # even a perfect rest would cover too little
            if items[at] == items[at - period]:
                score += 1
            elif _progresses(values, at, period) or _progresses(values, at + period, period):
                score += 1
                steps += 1
            else:
                score -= max(penalty, period)
                strays += 1
            if score <= 0:
                score, steps, strays = 0.0, 0, 0
            # The first cycle is covered too, but only once a whole second one has confirmed it.
            elif score >= max(period, 2) and score + period > best:
                best, best_counts = score + period, steps > strays
    return best / max(len(items), 1), best_counts
