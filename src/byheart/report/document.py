"""A report as plain parts, which both the page and the terminal can show."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from string import Formatter
from typing import Any

from byheart.report.rows import Row, number
from byheart.report.svg import Chart

Columns = dict[str, str | Callable[[Row], str]]  # by heading, a format string or a function that makes a row's cell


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
    chart: Chart | None = None
    table: Table | None = None
    galleries: dict[str, list[Tile]] = field(default_factory=dict)


@dataclass
class FindingGroup:
    severity: str
    test: str
    category: str | None
    total: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    matches: Counter[str] = field(default_factory=Counter)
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


class _Cells(Formatter):
    """Shows a missing value as a dash."""

    def format_field(self, value: Any, format_spec: str) -> str:
        return number(value, format_spec)


def tabulate(rows: list[Row], columns: Columns, page_only: Sequence[str] = ()) -> Table:
    cells = [partial(_Cells().vformat, each, ()) if isinstance(each, str) else each for each in columns.values()]
    return Table(list(columns), [[cell(row) for cell in cells] for row in rows], page_only)
