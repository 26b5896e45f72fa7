"""The field that says whose record this is: taking it out of a record, and reading its value as a name."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from byheart.data.records import same_name
from byheart.errors import InputError

ABSENT = object()

_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0")  # as pandas writes a column of numbers that has a gap
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_LEVELS = 3  # of the nested fields that a message lists


def take_field(row: Any, field: str) -> tuple[Any, Any]:
    """A copy of the row without the field, and its value or ABSENT. Case does not matter, and a dot leads inside."""
    if not isinstance(row, Mapping):
        return row, ABSENT
    if (name := _key(row, field)) is not None:
        return {other: value for other, value in row.items() if other != name}, row[name]
    outer, dot, inner = field.partition(".")
    if not dot or (name := _key(row, outer)) is None:
        return row, ABSENT
    rest, value = take_field(row[name], inner)
    return {**row, name: rest}, value


def _key(row: Mapping[Any, Any], field: str) -> str | None:
    return field if field in row else next((name for name in row if same_name(name, field)), None)


def field_paths(row: Any, level: int = 1) -> Iterator[str]:
    """What could be named as a field, with dots for nested ones."""
    for name, value in row.items() if isinstance(row, Mapping) else ():
        if isinstance(value, Mapping) and value and level < _MAX_LEVELS:
            yield from (f"{name}.{inner}" for inner in field_paths(value, level + 1))
        else:
            yield str(name)


def subject_name(value: Any, where: str) -> str | None:
    """None for no subject. 7, 7.0 and "7" are one name, and "007" is another."""
    if getattr(value, "ndim", None) == 0:  # numpy's or torch's scalar
        value = value.item()
    if value is None or value is ABSENT:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | UUID):
        raise InputError(
            f"{where}: the subject is a value of type {type(value).__name__}, not a string or a number. "
            "Name another field with --subject-field; a dot leads to a nested one, as in meta.customer."
        )
    if isinstance(value, float | Decimal) and Decimal(value).is_nan():
        return None
    if isinstance(value, float | Decimal) and Decimal(value).is_finite() and value == int(value):
        return str(int(value))
    name = str(value)
    if _SURROGATE.search(name):
        raise InputError(f"{where}: the subject holds half of a Unicode surrogate pair. Repair or remove it.")
    if whole := _WHOLE_FLOAT.fullmatch(name):
        return whole[1]
    return name if name.strip() else None
