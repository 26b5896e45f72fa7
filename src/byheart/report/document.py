"""A report as plain parts, which both the page and the terminal can show."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Tile:
    png: str  # in base 64
    name: str
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    chart: Callable[[], Markup] | None = None  # drawn only for the page
    table: Table | None = None
    galleries: dict[str, list[Tile]] = field(default_factory=dict)


@dataclass(frozen=True)
class Document:
    subject: str
    headline: str
    paragraphs: list[str]
    table: Table
    limits: list[str]
    sections: list[Section]
    source: str  # where the method comes from


def tabulate(rows: list[Row], columns: dict[str, Callable[[Row], str]]) -> Table:
    return Table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])


def number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def estimate(value: float | None, low: float | None, high: float | None, spec: str = "+.3f") -> str:
    return number(value, spec) + ("" if low is None else f" ({number(low, spec)} to {number(high, spec)})")


def estimate_of(row: Row, name: str, spec: str = "+.3f") -> str:
    return estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], spec)


def side(low: float | None, high: float | None) -> int:
    """1 or -1 for an interval wholly above or below zero, else 0."""
    return 0 if low is None or high is None else (low > 0) - (high < 0)
