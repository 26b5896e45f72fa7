"""Numbers that a state gives a person: of identity, social security, tax and passport."""

import functools
import importlib
import re
from collections.abc import Iterator

from byheart.lm.pii.kinds.cues import cue_before
from byheart.lm.pii.kinds.numbers import is_date, is_in_prose, is_series
from byheart.lm.pii.rule import Span

_CODE = re.compile(
    r"""(?ax)[A-Z\d](?<![^\W_].)(?<!\d[.-].)(?=[A-Z\d ./+-]{6})(?:
        (?<=[A-Z])[A-Z]\ \d\d\ ?\d\d\ ?\d\d\ [A-Z]\b
      | (?:(?<=\d)|[A-Z]{0,5}-?\d)[A-Z\d]*+(?:[./+-][A-Z\d]++|\ \d[A-Z\d]*+|(?<=\d)-?[kx])*+
    )"""
)
# Layouts that little else has, each with the module of python-stdnum that checks it.
_LAYOUTS = {
    r"(?!000|666)\d{3}-(?!00)\d\d-(?!0000)\d{4}": None,  # United States; stdnum refuses numbers that were misused
    r"[A-CEGHJ-PR-TW-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]": None,  # United Kingdom
    r"[STFGM]\d{7}[A-Z]": None,  # Singapore
    r"\d{3}\.\d{3}\.\d{3}-\d\d": None,  # Brazil
    r"\d{3}-\d{3}-\d{3} \d\d": None,  # Russia
    r"\d\d[01]\d[0-3]\d-[1-8]\d{6}": None,  # South Korea, whose newer numbers have no check digit
    r"2[0347]-\d{8}-\d": "ar.cuit",
    r"\d\d\.\d\d\.\d\d-\d{3}\.\d\d": "be.nn",
    r"\d{3}-\d{3}-\d{3}": "ca.sin",
    r"756\.?\d{4}\.?\d{4}\.?\d\d": "ch.ssn",
    r"\d\d?\.\d{3}\.\d{3}-[\dKk]": "cl.rut",
    r"\d{6}(?:19|20)\d{9}[\dXx]": "cn.ric",
    r"\d{6}/\d{4}": "cz.rc",
    r"[0-3]\d[01]\d{3}-\d{4}": "dk.cpr",
    r"\d{8}-?[A-Z]": "es.dni",
    r"[XYZ]-?\d{7}-?[A-Z]": "es.nie",
    r"\d{6}[A-FU-Y+-]\d{3}[\dA-Y]": "fi.hetu",
    r"[12] ?\d\d ?[01]\d ?\d[\dAB] ?\d{3} ?\d{3} ?\d\d": "fr.nir",
    r"\d{7}[A-W][ABHW]?": "ie.pps",
    r"[2-9]\d{3} \d{4} \d{4}": "in_.aadhaar",
    r"[A-Z]{5}\d{4}[A-Z]": "in_.pan",
    r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]": "it.codicefiscale",
    r"[0-3]\d{5}-\d{5}": "lv.pvn",
    r"[A-Z]{4}\d{6}[HM][A-Z]{5}[A-Z\d]\d": "mx.curp",
    r"[A-Z]{4}\d{6}[A-Z\d]{3}": "mx.rfc",
    r"\d{6}-\d\d-\d{4}": "my.nric",
    r"\d{5}-\d{7}-\d": "pk.cnic",
    r"(?:19|20)?\d{6}[+-]\d{4}": "se.personnummer",
    r"\d[ -]\d{4}[ -]\d{5}[ -]\d\d[ -]\d": "th.pin",
}
# Bare digits, by their length. Each of these has a date of birth and a check digit, or two check digits.
_BARE = {
    11: ["be.nn", "br.cpf", "ee.ik", "gr.amka", "no.fodselsnummer", "pl.pesel", "tr.tckimlik"],
    13: ["ro.cnp", "si.emso", "za.idnr"],
    16: ["id.nik"],
}
_ANY_LAYOUT = re.compile(r"(?<![\w./+-])(?:" + "|".join(_LAYOUTS) + r")(?![\w]|[./+-]\w)", re.ASCII)
_ENOUGH_DIGITS = re.compile(r"(?=.{7})(?!\d+\.\d+$)(?:\D*\d){4}")
_CONTINUED = re.compile("[a-z]")
_ISBN_OR_TIME = re.compile(r"97[89]\d{10}|1[2-8]\d{11}")


@functools.lru_cache(1)
def _codes(text: str) -> list[tuple[re.Match[str], str | None]]:
    """Runs of digits and capitals, each with its cue."""
    found, since = [], 0
    for code in _CODE.finditer(text):
        if _ENOUGH_DIGITS.match(text, *code.span()) and not _CONTINUED.match(text, code.end()):
            found.append((code, cue_before(text, code.start(), since)))
            since = code.end()
    return found


def cued(text: str) -> Iterator[Span]:
    for code, cue in _codes(text):
        if cue != "national_id" or is_series(code[0]):
            continue
        first = _ANY_LAYOUT.match(text, code.start())
        if first and (first.end() == code.end() or "-" in first[0]):
            yield first.span()
        elif len(code[0]) <= 24 and not is_date(code[0]):
            yield code.span()


def by_layout(text: str) -> Iterator[Span]:
    for code, cue in _codes(text):
        for match in _ANY_LAYOUT.finditer(text, code.start(), code.end() + 2):
            is_whole = " " not in match[0] or match.span() == code.span()
            if is_whole and _has_valid_layout(match[0], cue) and not is_series(match[0]):
                yield match.span()
        if not cue and code[0].isdigit() and is_in_prose(text, *code.span()) and _is_valid_bare(code[0]):
            yield code.span()


def _is_valid_bare(digits: str) -> bool:
    return not _ISBN_OR_TIME.fullmatch(digits) and any(_is_valid(each, digits) for each in _BARE.get(len(digits), ()))


def _has_valid_layout(written: str, cue: str | None) -> bool:
    """After a word such as "order", only the best-known layout counts."""
    if cue == "other":
        return bool(re.fullmatch(next(iter(_LAYOUTS)), written))
    modules = [module for layout, module in _LAYOUTS.items() if re.fullmatch(layout, written)]
    return any(module is None or _is_valid(module, written) for module in modules)


def _is_valid(module: str, written: str) -> bool:
    return bool(importlib.import_module(f"stdnum.{module}").is_valid(written))
