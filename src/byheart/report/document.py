"""A report as plain parts, which both the page and the terminal can show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]  # by heading, how to make a row's cell


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    page_only: Sequence[str] = ()  # the headings of columns that the terminal has no room for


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


@dataclass
class FindingGroup:
    severity: str
    test: str
    category: str | None
    total: int = 0
    rows: list[Row] = field(default_factory=list)  # the first few. Only the evidence page may show their text


@dataclass(frozen=True)
class Coverage:
    paragraphs: list[str]  # one for each test
    facts: list[str]  # what was read and left out. They take the place of the limits in the terminal
    preview: str | None  # a rendered record, without its own text


@dataclass(frozen=True)
class Document:
    subject: str
    headline: str
    paragraphs: list[str]
    table: Table
    limits: list[str]
    sections: list[Section]
    source: str  # where the method comes from
    outcome: str = ""  # colours the headline
    doubts: Sequence[str] = ()
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()  # on the table
    findings: list[FindingGroup] | None = None  # None if the command looks for none
    coverage: Coverage | None = None
    appendix: "Document | None" = None  # what a later command added to the run
    method: dict[str, str] = field(default_factory=dict)  # facts to show beside the settings


def tabulate(rows: list[Row], columns: Columns, page_only: Sequence[str] = ()) -> Table:
    return Table(list(columns), [[cell(row) for cell in columns.values()] for row in rows], page_only)


def number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def number_cell(name: str, spec: str) -> Callable[[Row], str]:
    return lambda row: number(row[name], spec)


def estimate(value: float | None, low: float | None, high: float | None, spec: str = "+.3f") -> str:
    return number(value, spec) + ("" if low is None else f" ({number(low, spec)} to {number(high, spec)})")


def estimate_of(row: Row, name: str, spec: str = "+.3f") -> str:
    return estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], spec)


def side(low: float | None, high: float | None) -> int:
    """1 or -1 for a confidence interval wholly above or below zero, else 0."""
    return 0 if low is None or high is None else (low > 0) - (high < 0)
