"""The lists of --values and --allow."""

import contextlib
import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from byheart.data.records import Source
from byheart.errors import InputError
from byheart.lm.pii.scripts import plain

_WAY_OUT = "Give a text file with one value a line, or in Python a list of strings."
_EDGES = r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+$"


def read_list(flag: str, given: Any) -> tuple[str, ...] | None:
    """The distinct values, sorted. Its own result comes back unchanged."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        given = _lines(flag, Path(os.path.expanduser(given)))
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise InputError(f"{flag} holds something that is no string. {_WAY_OUT}")
    if not (values := {re.sub(_EDGES, "", each) for each in listed} - {""}):
        raise InputError(f"{flag} holds no value. {_WAY_OUT}")
    return tuple(sorted(values))


def _lines(flag: str, path: Path) -> list[str]:
    from byheart.data.readers.streams import bounded_lines, open_text

    if not os.path.isfile(path):  # its name is not shown, since it may be a value given in the file's place
        raise InputError(f"{flag} names a file that does not exist, or a folder or a pipe. {_WAY_OUT}")
    with open_text(path, None) as text:
        try:
            lines = list(bounded_lines(text, Source(str(path), "text")))
        except UnicodeError:
            raise InputError(f"{flag} {path} is not UTF-8 text. Save the file as UTF-8.") from None
    if any("\0" in line for line in lines):
        raise InputError(f"{flag} {path} is not UTF-8 text. Save the file as UTF-8.")
    suffixes = {each.lower() for each in path.suffixes}
    if suffixes & {".json", ".jsonl"}:
        raise InputError(f"{flag} {path} is JSON. {_WAY_OUT}")
    return _column(flag, path, lines) if suffixes & {".csv", ".tsv"} else lines


def _column(flag: str, path: Path, lines: list[str]) -> list[str]:
    """A spreadsheet quotes some cells and pads rows. Whole rows of a table would match nothing, and so look clean."""
    values = []
    for number, line in enumerate(lines, 1):
        cell = re.fullmatch(r'\s*+("(?:[^"]|"")*+"|[^,;\t]*+)[\s,;]*+', line)
        if not cell:
            raise InputError(
                f"{flag} {path}, line {number}, has several columns. Save the values as one column, or in a .txt file."
            )
        values.append(next(csv.reader([cell[1]]))[0] if cell[1].startswith('"') else cell[1])
    return values


def digest(values: Sequence[str]) -> str | None:
    """What a manifest stores in the list's place."""
    return "sha256:" + hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16] if values else None


def _normal_form(value: str) -> str:
    """The same for an address in any letter case, and for a number in any layout."""
    value = plain(value)
    if re.fullmatch(r"[^\s@]+@[^\s@]+|[\da-fA-F:]*:[\da-fA-F:]*|\d{1,3}(?:\.\d{1,3}){3}", value):
        return value.casefold()
    if re.fullmatch(r"(?:[A-Za-z]{2}\d\d[A-Za-z\d ]{11,40}|(?=\D*\d)[\d\s().+/-]+)", value):
        return re.sub(r"\W", "", value).upper()
    return value


def normal_forms(value: str) -> set[str]:
    """Two values are the same if they share one. A number with a country code also has those of its own country."""
    forms = {_normal_form(value)}
    if re.fullmatch(r"\(?\+[\d\s()./-]{7,30}", plain(value)):
        import phonenumbers

        with contextlib.suppress(phonenumbers.NumberParseException):
            number = phonenumbers.parse(plain(value))
            styles = (phonenumbers.PhoneNumberFormat.NATIONAL, phonenumbers.PhoneNumberFormat.E164)
            forms |= {_normal_form(phonenumbers.format_number(number, style)) for style in styles}
    return forms


def check_apart(known: Sequence[str], allowed: Sequence[str]) -> None:
    if not allowed:
        return
    public = {form for value in allowed for form in normal_forms(value)}
    if both := [value for value in known if normal_forms(value) & public]:
        raise InputError(
            f"--values and --allow have {len(both):,} of their values in common. A value is either sensitive or "
            "public, so remove each from one list."
        )
