"""Records from CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from byheart.data.readers.streams import bounded_lines
from byheart.data.readers.tables.headers import SAMPLE_ROWS, Certainty, Header, Row, find_header
from byheart.data.readers.tables.rows import table_records
from byheart.data.records import MAX_RECORD_CHARACTERS, Record, Source, too_large
from byheart.errors import InputError

_SAMPLE_CHARACTERS = 1 << 20
_SAMPLE_LINES = 20_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)
_BLANK_ROW = re.compile(r"[\s,;|]*")


class _Layout(NamedTuple):
    fit: tuple[Certainty, bool, float, int]  # the layout with the highest value wins
    dialect: dict[str, Any]
    header: Header


def read_csv(text: TextIO, source: Source, field: str | None) -> Iterator[Record]:
    """One record a row. `text` must be opened with newline="", and blank rows are skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = bounded_lines(text, source)
    delimiters = "\t,;|" if source.format == "tsv" else ",;\t|"
    for first, line in enumerate(lines, 1):
        if first == 1 and (hint := _EXCEL_HINT.match(line)):
            delimiters = hint[1]
        elif not _BLANK_ROW.fullmatch(line):
            sample = _take(chain([line], lines))
            if layout := _find_layout(sample, delimiters, source, first, field):
                rows = _rows(chain(sample, lines), layout.dialect, source, first)
                yield from table_records(rows, layout.header, source, field)
                return
            # With no row to judge, either the first one is malformed or the sample is blank.
            if next(_rows(chain(sample, lines), {"delimiter": delimiters[0]}, source, first), None):
                raise InputError(f"{source.name} has no header. Add a first row that names the columns: id,text")


def _take(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS and len(sample) > 1:
            break
    return sample


def _rows(lines: Iterable[str], dialect: dict[str, Any], source: Source, first: int) -> Iterator[Row]:
    line, size = first, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for each in lines:
            size += len(each)
            if size > MAX_RECORD_CHARACTERS:
                raise too_large(source.at(line))
            yield each

    try:
        reader = csv.reader(measured(), strict=True, **dialect)
        for cells in reader:
            if cells == [""] or any(cell.strip() for cell in cells):  # a lone "" is an empty record
                yield line, cells
            line, size = first + reader.line_num, 0
    except csv.Error as error:
        raise InputError(
            f"{source.at(line)}: a quoted cell is not closed properly ({error}). "
            "Double each quotation mark inside a cell, or save the data as JSONL."
        ) from None


def _find_layout(sample: list[str], delimiters: str, source: Source, first: int, field: str | None) -> _Layout | None:
    """The delimiter and quoting that give `sample` the most certain header and the most uniform row width."""
    layouts = []
    for delimiter in delimiters:
        dialect: dict[str, Any] = {"delimiter": delimiter}
        rows, failure = _try_rows(sample, dialect, source, first)
        if delimiter == "\t":
            # Many programs write tabs between cells and never quote, so a cell may begin with any mark.
            unquoted = dialect | {"quoting": csv.QUOTE_NONE}
            plain_rows, _ = _try_rows(sample, unquoted, source, first)
            if len({len(cells) for _, cells in plain_rows}) == 1 and len(plain_rows[0][1]) > 1:
                breaks = max((cell.count("\n") for _, cells in rows for cell in cells), default=0)
                if failure or breaks > 1:
                    dialect, rows = unquoted, plain_rows
                elif breaks:
                    source.note("two lines that could each be a row were read as one, joined by quotation marks")
        if rows:
            layouts.append(_layout_of(rows, dialect, field))
    return max(layouts, key=lambda layout: layout.fit, default=None)


def _try_rows(sample: list[str], dialect: dict[str, Any], source: Source, first: int) -> tuple[list[Row], bool]:
    rows: list[Row] = []
    try:
        rows.extend(islice(_rows(sample, dialect, source, first), SAMPLE_ROWS))
    except InputError:  # the real pass reports it, if this dialect wins
        return rows, True
    return rows, False


def _layout_of(rows: list[Row], dialect: dict[str, Any], field: str | None) -> _Layout:
    header = find_header(rows, field)
    names, body = rows[header.number][1], rows[header.number + 1 :]
    if len(names) > 1 and all(cell.startswith(" ") for cell in names[1:]):
        dialect = dialect | {"skipinitialspace": True}
    even = sum(len(cells) == len(names) for _, cells in body) / max(len(body), 1)
    is_table = len(names) > 1 and even > 0.5
    # Under the wrong delimiter any table is one column, and its title would pass for the header.
    certainty = Certainty.SURE if is_table and header.certainty == Certainty.LIKELY else header.certainty
    return _Layout((certainty, len(names) > 1, even, len(body)), dialect, header)
