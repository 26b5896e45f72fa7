"""Checks on settings, with messages that name the flag."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from byheart.errors import InputError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 1 << 62:
        raise InputError(f"{flag(name)} is {value!r}. It must be a whole number, {least} or more.")
    return operator.index(value)


def between(name: str, value: Any, low: float, high: float = math.inf, *, from_low: bool = False) -> float:
    """A number above `low`, or with `from_low` equal to it, and below `high`."""
    if not (isinstance(value, numbers.Real) and (low < float(value) < high or (from_low and value == low))):
        limits = f"{'at least' if from_low else 'above'} {low}" + (f" and below {high}" if high < math.inf else "")
        raise InputError(f"{flag(name)} is {value!r}. It must be a number {limits}.")
    return float(value)


def share(name: str, value: Any, *, from_zero: bool = True) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1 and (from_zero or value)):
        raise InputError(
            f"{flag(name)} is {value!r}. It must be a share, {'from' if from_zero else 'above'} 0 up to 1."
        )
    return float(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"{flag(name)} is {value!r}. Use one of {', '.join(choices)}.")


def whole_fields(settings: Any, **least: int) -> None:
    """Check fields of a frozen dataclass, and make them plain ints. None passes where it is the default."""
    for name, lowest in least.items():
        value = getattr(settings, name)
        if value is not None or getattr(type(settings), name) is not None:
            object.__setattr__(settings, name, whole(name, value, lowest))
