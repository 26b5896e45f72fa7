"""The runs of digits that may be a phone number, a card or an identifier. They are found once for all three."""

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from byheart.lm.pii.kinds.cues import cue_before

START = r"(?<![A-Za-z0-9])(?<!\d[.-])"
END = r"(?:(?=(?i:x|ext\.?)\d)|(?![A-Za-z0-9]|[.-]\d))"

_RUN = re.compile(r"(?a)[\d+(](?:(?<=\d)|[+(]?(?<!\(\()\d)(?:(?:[ ./-]|\)[ ./-]?|[ -]?\(| - |/ )?\d){6,}+")
_FRACTION = re.compile(r"\d{1,2}\.\d+")
_LIST = re.compile(r"\s*(?:[,;/]|,? ?(?:or|and|oder|ou|o|или|或))\s*")
_YEAR, _DAY = r"(?:1[5-9]|20)\d\d", r"[0-3]?\d"
_DATE = re.compile(
    rf"(?<!\d)(?:{_YEAR}([./-]){_DAY}\1{_DAY}|{_DAY}([./-]){_DAY}\2{_YEAR})(?![./-]?\d)"
    rf"|^(?:{_YEAR} ?[/-] ?{_YEAR}|{_DAY} {_DAY} {_YEAR}|{_YEAR} [01]\d {_DAY}|(?:19|20)\d\d[01]\d[0-3]\d)$"
    rf"|^{_DAY}([./-]){_DAY}\3\d\d(?: |$)|^\d\d?\.\d\d ?- ?\d\d?\.\d\d$"
)
_QUANTITY_BEFORE = re.compile(r"(?:[$€£¥₹₽^]|\b(?:USD|EUR|GBP|CHF|Rs?\.?))\s?$")
_QUANTITY_AFTER = re.compile(
    r"\s?(?:[$€£¥₹₽%°元円원]|(?:USD|EUR|GBP|CHF|kr|zł|Kč|\u0440\u0443\u0431|km|kg|ms|ns|[kMG]?Hz|[kKMG]B|bytes|times"
    r"|euros?|dollars|people|users)\b)"
)
_CUT, _REST = re.compile(r"\d[,:]$"), re.compile(r"[,:]\d{1,3}(?!\d)")
_WORD_BEFORE = re.compile(r"(?:^\s?[\"(]?|[^\W\d_][,.:?!]?\s+[\"(]?|[^\0-\x7f][:,]?)$")
_WORD_AFTER = re.compile(r"[\")]?(?:[.,;?!]?(?:\s*$|\s+[^\W\d_]|<|,?[^\0-\x7f])|[.?!]\s)")


class Number(NamedTuple):
    text: str  # all of it, with this number in it
    start: int
    end: int
    cue: str | None

    @property
    def written(self) -> str:
        return self.text[self.start : self.end]

    def parts(self, layout: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """A run may hold several values, or a value and a date."""
        return (each for each in layout.finditer(self.text, self.start, self.end + 5) if each.end() <= self.end)

    def is_quantity(self) -> bool:
        before = _QUANTITY_BEFORE.search(self.text, max(self.start - 5, 0), self.start)
        return bool(before or _QUANTITY_AFTER.match(self.text, self.end))

    def is_cut(self) -> bool:
        """It goes on over a comma or a colon, as a time or a decimal does."""
        return bool(_CUT.search(self.text, max(self.start - 2, 0), self.start) or _REST.match(self.text, self.end))

    def is_in_prose(self) -> bool:
        return is_in_prose(self.text, self.start, self.end)


@functools.lru_cache(1)
def numbers(text: str) -> list[Number]:
    """Those of 7 digits or more. In a list, each has the cue of the first."""
    found, since, cue = [], 0, None
    for run in _RUN.finditer(text):
        start, end = run.span()
        if text[start] == "(" and ")" not in run[0]:
            start += 1
        if _FRACTION.fullmatch(run[0]):
            continue
        if not _LIST.fullmatch(text, since, start):
            cue = cue_before(text, start, since)
        found.append(Number(text, start, end, cue))
        since = end
    return found


def is_in_prose(text: str, start: int, end: int) -> bool:
    """It has words on both sides, and so is in no table, formula or path."""
    return bool(_WORD_BEFORE.search(text, max(start - 6, 0), start) and _WORD_AFTER.match(text, end, end + 6))


def digits_of(written: str) -> str:
    return re.sub(r"\D", "", written)


def is_date(written: str) -> bool:
    return bool(_DATE.search(written))


def is_series(written: str) -> bool:
    """Years and line numbers come in groups too, and so do bits and the zeros of a placeholder."""
    if re.search("[A-Z]", written):
        return False
    groups = [int(each) for each in re.findall(r"\d{1,30}", written)]
    steps = {after - before for before, after in pairwise(groups)}
    counts = len(steps) == 1 and all(abs(step) <= 10 or step % 5 == 0 for step in steps)
    if len(groups) >= 3 and (counts or all(1500 <= each < 2100 for each in groups)):
        return True
    digits = digits_of(written)
    return set(digits) <= {"0", "1"} or len(set(digits)) == 1
