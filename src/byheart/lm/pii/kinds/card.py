"""Numbers of payment cards, of 12 to 19 digits."""

import re
from collections.abc import Iterator

from stdnum import luhn

from byheart.lm.pii.kinds.numbers import END, START, digits_of, is_series, numbers
from byheart.lm.pii.rule import Span

_BARE = rf"{START}(?<![+-])(?<!\b\d,)\d{{12,19}}{END}"
_GROUPED = rf"{START}(?<!\+)\d{{4}}([ .-])(?:\d{{4}}\1\d{{4}}(?:\1\d{{4}}|\1\d{{1,3}}|)|\d{{6}}\1\d{{4,5}}){END}"
_NINETEEN = re.compile(rf"{START}\d{{4}}([ -])(?:\d{{4}}\1){{3}}\d{{3}}{END}")
_LAYOUTS = re.compile(f"{_GROUPED}|{_BARE}")
_ANY_GROUPS = re.compile(rf"{START}\d(?:[ -]?\d){{11,18}}{END}")
_CELL_BEFORE = re.compile(r"(?<!\S)(?:\d{3,}|(?=[a-f]*\d)[\da-f]{4})\s+$")
_CELL_AFTER = re.compile(r"(?! (?:0[1-9]|1[0-2])[2-4]\d\b(?! \d{4}))\s+(?:\d{4,}|(?=[a-f]*\d)[\da-f]{4})(?![\w/-])")
_ISSUED = re.compile(
    r"""(?x) 4(?:\d{12}|\d{15}|\d{18})                      # Visa
    | (?:5[1-5]|2[2-7]|8[126]|9[78])\d{14}                  # Mastercard, Mir, RuPay, Troy and others
    | 3[47]\d{13} | 3[0689]\d{12} | 3[05689]\d{14}          # American Express, Diners Club and JCB
    | (?:1800|2131)\d{11}                                   # older JCB
    | (?:5[06-9]|6\d)\d{10,17} | 0604\d{8}                  # Maestro, Discover and UnionPay"""
)


def cued(text: str) -> Iterator[Span]:
    """After a word such as "card", it need not pass Luhn's check."""
    for number in numbers(text):
        if number.cue == "card" and not number.is_quantity():
            matches = [*filter(_passes, number.parts(_NINETEEN)), *number.parts(_LAYOUTS), *number.parts(_ANY_GROUPS)]
            yield from (each.span() for each in matches[:1] if len(set(digits_of(each[0]))) > 1)


def by_layout(text: str) -> Iterator[Span]:
    for number in numbers(text):
        if number.end - number.start < 12 or number.is_quantity():
            continue
        for match in [*number.parts(_NINETEEN), *number.parts(_LAYOUTS)]:
            if _passes(match):
                is_card = number.cue != "other" or not match[0].isdigit()
            else:
                is_card = number.cue != "other" and _is_made_up(match)
            if is_card and not is_series(match[0]) and not _is_in_table(match):
                yield match.span()


def _passes(match: re.Match[str]) -> bool:
    digits = digits_of(match[0])
    return bool(_ISSUED.fullmatch(digits) and luhn.is_valid(digits))


def _is_made_up(match: re.Match[str]) -> bool:
    """Digits in a card's usual groups need not pass Luhn's check."""
    is_round = all(each.endswith("0") for each in re.findall(r"\d+", match[0]))
    return not is_round and bool(re.fullmatch(r"[1-9]\d{3}[ -](?:\d{4}[ -]\d{4}[ -]\d{4}|\d{6}[ -]\d{4,5})", match[0]))


def _is_in_table(match: re.Match[str]) -> bool:
    """Other numbers stand before or after it, in its row or the next, and they are no card or expiry date."""
    if " " not in match[0]:
        return False
    text, (start, end) = match.string, match.span()
    before, after = text[max(start - 30, 0) : start], text[end : end + 30]
    if _CELL_BEFORE.search(before) and not _ends_with_card(before.rstrip()):
        return True
    following = _LAYOUTS.match(after.lstrip())
    return bool(_CELL_AFTER.match(after)) and not (following and _passes(following))


def _ends_with_card(text: str) -> bool:
    return any(_passes(each) for each in [_LAYOUTS.fullmatch(text[-length:]) for length in (19, 17)] if each)
