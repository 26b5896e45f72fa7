"""Phone numbers: with a country code, after a cue, or in a country's own layout."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

import phonenumbers
from phonenumbers import PhoneNumberFormat, PhoneNumberType
from stdnum import isbn

from byheart.lm.pii.kinds.numbers import END, START, Number, digits_of, is_date, is_series, numbers
from byheart.lm.pii.rule import Span

_INTERNATIONAL = re.compile(rf"(?<![0-9+])(?<!\d[eE])(?:\(\+|\+\(?)[1-9](?:[ .()/-]{{0,3}}\d){{6,16}}{END}")
_AMERICAN = re.compile(
    rf"{START}(?<!\+)(?:(?:00)?1[ .-])?(?:\(\d{{3}}\)[ .-]?\d{{3}}[ .-]|\d{{3}}[ ./-]\d{{3}}[.-])\d{{4}}{END}"
)
_LOCAL = re.compile(r"([2-9]\d\d)-(\d{4})")
_TRUNK_ZERO = re.compile(r"\(?0(?:0 ?| |)[1-9]\d{0,4}(?:\)[ -]?|[ /.-]| - |/ )\d{2,8}(?:[ .-]\d{2,6}){0,3}")
_AREA_IN_BRACKETS = re.compile(r"(?:\d{1,2} )?\(\d{2,4}\)[ /-]?\d{3,5}(?:[ -]\d{2,4}){1,2}")
_DECIMALS = re.compile(r"\+?\d+\.\d+(?:[ /-]+\d+(?:\.\d+)?)*|(?:\d+[ /-]+)+\d+\.\d+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[ .]\d{3})+")
_START, _END = re.compile(rf"{START}(?<!\+)[\d(]"), re.compile(END)
_LABEL_AFTER = re.compile(r"(?im)[ -]?\(?(?:fax|mobile|cell|phone|tel|office|home|work)(?:\)|,|$)")
_LENGTHS = range(7, 16)


def international(text: str) -> Iterator[Span]:
    for number in numbers(text):
        for match in number.parts(_INTERNATIONAL) if "+" in number.written else ():
            is_signed = re.fullmatch(r"\+\d{1,9}", match[0]) and number.cue != "phone"
            if not is_signed and (length := _international_length(match[0], number.cue == "phone")):
                yield match.start(), match.start() + length


def _international_length(written: str, is_cued: bool) -> int:
    """Another number may follow after a space, so the library says where it ends."""
    ends = [len(written), *(each.start() for each in reversed(list(re.finditer(r"(?<=\d) ", written))))]
    parsed = {end: _parse("+" + digits_of(written[:end]), None) for end in ends}
    if _DECIMALS.fullmatch(written) and not is_cued and not re.fullmatch(r"\+\d{1,3}\.\d{9,12}", written):
        return 0  # other than as domain registries write a number
    for end, number in parsed.items():
        if number and phonenumbers.is_valid_number(number) and len(digits_of(written[:end])) in _LENGTHS:
            return end
    if is_cued:
        return len(written)
    if not (number := parsed[len(written)]) or _DECIMALS.fullmatch(written) or is_date(written) or is_series(written):
        return 0
    is_grouped = not written[1:].isdigit() and not _THOUSANDS.fullmatch(written[1:])
    is_possible = phonenumbers.is_possible_number(number) or (is_grouped and len(digits_of(written)) >= 9)
    return len(written) if is_possible else 0


def cued(text: str) -> Iterator[Span]:
    for number in numbers(text):
        if number.cue != "phone" and not (number.cue is None and _LABEL_AFTER.match(text, number.end)):
            continue
        written = number.written
        if (american := _AMERICAN.match(text, number.start)) and american.end() <= number.end:
            yield american.span()
        elif _is_whole(number) and len(digits_of(written)) in _LENGTHS and not _is_something_else(number):
            yield number.start, number.end


def by_layout(text: str) -> Iterator[Span]:
    for number in numbers(text):
        for match in number.parts(_AMERICAN):
            if not is_series(match[0]) and (number.cue != "other" or "(" in match[0]):
                yield match.span()
        if number.cue != "other" and _is_whole(number) and _is_national(number) and not _is_something_else(number):
            yield number.start, number.end


def _is_whole(number: Number) -> bool:
    if re.fullmatch(r"[A-Za-z]{2}/", number.text[max(number.start - 3, 0) : number.start]):
        return False  # a part of a path
    return bool(_START.match(number.text, number.start) and _END.match(number.text, number.end))


def _is_something_else(number: Number) -> bool:
    written = number.written
    is_decimal = _DECIMALS.fullmatch(written) and not (number.cue == "phone" and re.match(r"\d{3,4}\.\d{4}", written))
    is_round = _THOUSANDS.fullmatch(written) and written.endswith("000") and number.cue != "phone"
    if number.is_cut() and not re.match(r"[0(]", written):
        return True
    return bool(is_decimal or is_round or is_date(written) or is_series(written) or number.is_quantity())


def _is_national(number: Number) -> bool:
    """With no cue. The more ordinary its layout is, the more else must speak for it."""
    written, digits = number.written, digits_of(number.written)
    if local := _LOCAL.fullmatch(written):
        low, high = map(int, local.groups())
        is_range = (low % 5 == 0 and high % 50 == 0) or 0 < high - low < 200
        return not is_range and not re.search(
            r"\w[/:_-]$|[A-Z]{2} $", number.text[max(number.start - 3, 0) : number.start]
        )
    if not 8 <= len(digits) <= 15:
        return False
    if written.isdigit():
        return number.is_in_prose() and _is_bare_mobile(number)
    if _AREA_IN_BRACKETS.fullmatch(written):
        return not re.match(r"(?:\d+ )?\((?:19|20)\d\d\)", written)  # a citation's volume, year and pages
    if _TRUNK_ZERO.fullmatch(written) and len(digits) >= 9:
        is_isbn = written.count("-") == 3 and isbn.is_valid(written)
        is_zip_code = re.fullmatch(r"\d{5}-\d{4}", written)
        return not is_isbn and not is_zip_code and (number.is_in_prose() or not _is_in_table(number))
    if re.fullmatch(r"(?:1 )?[2-9]\d\d \d{3} \d{4}", written):
        return not _is_in_table(number) and (number.is_in_prose() or _is_valid(written, "US"))
    if _THOUSANDS.fullmatch(written) or not number.is_in_prose() or _is_in_table(number) or _is_sorted(written):
        return False
    groups = _groups(written)
    return len(groups) > 2 and any(_is_valid(written, region) for region in _regions_by_groups().get(groups, ()))


def _is_bare_mobile(number: Number) -> bool:
    written = number.written
    if re.search("[\u4e00-\u9fff]", number.text[max(number.start - 3, 0) : number.end + 3]) and written[0] == "1":
        return len(written) == 11 and _is_valid(written, "CN")
    return (
        bool(re.fullmatch(r"0[1-9]\d{8,9}", written)) and not written.startswith("01234") and not isbn.is_valid(written)
    )


def _is_in_table(number: Number) -> bool:
    """Or in a dump of bytes."""
    if not re.fullmatch(r"[\d ]+", number.written):
        return False
    before, after = number.text[max(number.start - 6, 0) : number.start], number.text[number.end : number.end + 6]
    cell = r"\b(?:\d[\da-fA-F]|[a-fA-F]\d|ff|FF)\b"
    return bool(re.search(rf"(?:{cell}|\d:?)\s+$", before) or re.match(rf"\s+(?:{cell}|\d)", after))


def _is_sorted(written: str) -> bool:
    groups = re.findall(r"\d+", written)
    return len(set(map(len, groups))) == 1 and groups == sorted(groups)


def _groups(written: str) -> tuple[int, ...]:
    return tuple(map(len, re.findall(r"\d+", written)))


@functools.cache
def _regions_by_groups() -> dict[tuple[int, ...], list[str]]:
    """The countries that write a number in groups of these sizes, by the library's own examples."""
    regions = defaultdict(list)
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for use in (PhoneNumberType.MOBILE, PhoneNumberType.FIXED_LINE):
            if example := phonenumbers.example_number_for_type(region, use):
                regions[_groups(phonenumbers.format_number(example, PhoneNumberFormat.NATIONAL))].append(region)
    return {groups: list(dict.fromkeys(each)) for groups, each in regions.items()}


def _is_valid(written: str, region: str) -> bool:
    number = _parse(digits_of(written), region)
    return number is not None and phonenumbers.is_valid_number(number)


def _parse(digits: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(digits, region)
    except phonenumbers.NumberParseException:
        return None
