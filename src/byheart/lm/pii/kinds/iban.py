"""International bank account numbers."""

import re
from collections.abc import Iterator

from phonenumbers import SUPPORTED_REGIONS
from stdnum import iban
from stdnum.iso7064 import mod_97_10

from byheart.lm.pii.rule import Span

_START = re.compile(r"(?a)\d(?<=[A-Za-z]{2}\d)(?<![^\W_]...)\d(?=(?:[ -]?[A-Za-z\d]){11})")
_GROUPS = re.compile(r"(?a)[A-Za-z\d]{4,34}+(?:[ -][A-Za-z\d]{1,30}+){0,8}(?![^\W_])")
_LENGTHS = range(15, 35)


def accounts(text: str) -> Iterator[Span]:
    for start in (each.start() - 2 for each in _START.finditer(text)):
        if text[start : start + 2].upper() not in SUPPORTED_REGIONS:
            continue
        groups = _GROUPS.match(text, start)
        ends = [start + each.end() for each in re.finditer(r"\w+", groups[0] if groups else "")]
        numbers = {end: re.sub("[ -]", "", text[start:end]) for end in ends}
        numbers = {end: each for end, each in numbers.items() if len(each) in _LENGTHS and _is_plausible(each)}
        ends = [end for end, each in numbers.items() if _is_registered(each)]
        ends = ends or [end for end, each in numbers.items() if each.isupper() and _checks(each) and _is_bban(each)]
        if ends:
            yield start, ends[-1]


def _is_plausible(number: str) -> bool:
    return (number.isupper() or number.islower()) and sum(map(str.isdigit, number)) >= 7


def _checks(number: str) -> bool:
    return bool(mod_97_10.is_valid((number[4:] + number[:4]).upper()))


def _is_registered(number: str) -> bool:
    """It has its country's length and structure. In capitals that is enough, so a mistyped one counts too."""
    if number.isupper():
        number = number[:2] + iban.calc_check_digits(number) + number[4:]
    return bool(iban.is_valid(number, check_country=False))


def _is_bban(number: str) -> bool:
    """As in the countries that use IBANs and are not in the registry."""
    return bool(re.fullmatch(r"[A-Z]{0,4}\d+", number[4:]))
