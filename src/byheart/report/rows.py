"""Picking rows of a saved table, and reading the estimates in them."""

from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]


def matching(rows: list[Row], **values: Any) -> list[Row]:
    return [row for row in rows if values.items() <= row.items()]


def named(rows: Mapping[str, Any]) -> list[Row]:
    """Each row with its key as its `name`."""
    return [{"name": name, **row} for name, row in rows.items()]


def number(value: Any, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def bounds(row: Row, name: str) -> tuple[Any, Any]:
    """A column's confidence interval: `NAME_low` and `NAME_high`, or for the row's main estimate `low` and `high`."""
    return (row[f"{name}_low"], row[f"{name}_high"]) if f"{name}_low" in row else (row["low"], row["high"])


def estimate(row: Row, name: str, spec: str = "+.3f", scale: int = 1) -> str:
    value, low, high = (None if each is None else scale * each for each in (row[name], *bounds(row, name)))
    if low is None:
        return number(value, spec)
    return f"{number(value, spec)} ({number(low, spec)} to {number(high, spec)})"


def points(row: Row, name: str, spec: str = "+.2f") -> str:
    """A difference of shares with its confidence interval, in percentage points."""
    return estimate(row, name, spec, scale=100)


def side(row: Row, name: str) -> int:
    """1 or -1 for a confidence interval wholly above or below zero, else 0."""
    low, high = bounds(row, name)
    return 0 if low is None or high is None else (low > 0) - (high < 0)
