"""Records from CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from byheart.data.fields import USUAL_FIELDS, same_name
from byheart.data.records import MAX_RECORD_CHARACTERS, Record, Source, too_large
from byheart.data.streams import bounded_lines
from byheart.errors import InputError, field_name

_SAMPLE_CHARACTERS = 1 << 20
_SAMPLE_ROWS = 200
_TITLE_ROWS = 12  # how far down the header may stand
_NAME_CHARACTERS = 64
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)

Row = tuple[int, list[str]]  # first line, cells


class _Layout(NamedTuple):
    fit: tuple[bool, bool, float, int]  # the layout that is greatest in this is taken
    dialect: dict[str, Any]
    header_line: int
    has_title: bool


def read_csv(text: TextIO, source: Source, field: str | None) -> Iterator[Record]:
    """One record a row. `text` must be opened with newline="", and blank rows are no records."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = bounded_lines(text, source)
    sample = _take(lines)
    layout = _find_layout(sample, source, field)
    if layout is None:
        return
    if layout.has_title:
        source.note("the lines above the header were passed over")
    # In a file whose every line end was converted, those inside cells were converted too.
    converted = not any(line.endswith("\n") and not line.endswith("\r\n") for line in sample)
    rows = _rows(chain(sample[layout.header_line - 1 :], lines), layout.dialect, source, layout.header_line)
    line, header = next(rows)
    names = _column_names(header, source.at(line))
    for line, cells in rows:
        if cells == header and len(header) > 1:  # files were joined
            continue
        if len(cells) < len(_trimmed(header)) or len(_trimmed(cells)) > len(header):
            raise InputError(
                f"{source.at(line)}: the row has {len(cells)} cells and the header has {len(header)}. "
                "Put text that holds the delimiter or a line break in double quotes, or remove the row."
            )
        if converted and any("\r" in cell for cell in cells):
            source.note("Windows line ends were read as plain ones")
            cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
        yield Record(line, dict(zip(names, cells, strict=False)))


def _take(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    return sample


def _rows(lines: Iterable[str], dialect: dict[str, Any], source: Source, first: int = 1) -> Iterator[Row]:
    reader = csv.reader(lines, strict=True, **dialect)
    line = first
    try:
        for cells in reader:
            if cells == [""] or any(cell.strip() for cell in cells):  # a lone "" is an empty record
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(source.at(line)) from None
        raise InputError(
            f"{source.at(line)}: a quoted cell is not closed properly ({error}). "
            "Double each quotation mark inside a cell, or save the data as JSONL."
        ) from None


def _find_layout(sample: list[str], source: Source, field: str | None) -> _Layout | None:
    """The delimiter, quoting and header line that make the most even table of `sample`."""
    hint = _EXCEL_HINT.match(sample[0]) if sample else None
    if hint:
        sample = ["\n", *sample[1:]]
    if not any(line.strip() for line in sample):
        return None
    wanted = [field] if field else USUAL_FIELDS
    layouts = []
    for delimiter in hint[1] if hint else "\t,;|" if source.format == "tsv" else ",;\t|":
        dialect: dict[str, Any] = {"delimiter": delimiter}
        rows, failure = _try_rows(sample, dialect, source)
        if delimiter == "\t":
            # Many programs write tabs between cells and never quote, so a cell may begin with any mark.
            unquoted = dialect | {"quoting": csv.QUOTE_NONE}
            plain_rows, _ = _try_rows(sample, unquoted, source)
            if len({len(cells) for _, cells in plain_rows}) == 1 and len(plain_rows[0][1]) > 1:
                breaks = max((cell.count("\n") for _, cells in rows for cell in cells), default=0)
                if failure or breaks > 1:
                    dialect, rows = unquoted, plain_rows
                elif breaks:
                    source.note("two lines that could each be a row were read as one, joined by quotation marks")
        if layout := _layout_of(rows, dialect, wanted):
            layouts.append(layout)
    if not layouts:
        raise InputError(f"{source.name} has no header row. Add a first line that names the columns, such as: id,text")
    return max(layouts, key=lambda layout: layout.fit)


def _try_rows(sample: list[str], dialect: dict[str, Any], source: Source) -> tuple[list[Row], bool]:
    rows: list[Row] = []
    try:
        rows.extend(islice(_rows(sample, dialect, source), _SAMPLE_ROWS))
    except InputError:  # the real pass reports it, if this dialect wins
        return rows, True
    return rows, False


def _layout_of(rows: list[Row], dialect: dict[str, Any], wanted: list[str]) -> _Layout | None:
    if not rows:
        return None
    width = max(Counter(len(cells) for _, cells in rows).items(), key=lambda item: item[::-1])[0]
    top = [cells for _, cells in rows[:_TITLE_ROWS]]
    named = [
        number
        for number, cells in enumerate(top)
        if _could_be_header(cells)
        and any(same_name(cell, name) for cell in cells for name in wanted)
        and not (number and any(cell.strip().isdigit() for cell in cells))  # data that holds the word "text"
    ]
    # A title may be padded with empty cells. A table's index has no name, so a header may begin with one.
    full = [number for number, cells in enumerate(top) if len(_trimmed(cells)) >= max(width - 1, min(width, 2))]
    number = (named or full or [0])[0]
    header = top[number]
    if not _could_be_header(header):
        return None
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        dialect = dialect | {"skipinitialspace": True}
    body = rows[number + 1 :]
    even = sum(len(cells) == len(header) for _, cells in body) / max(len(body), 1)
    return _Layout((bool(named), len(header) > 1, even, len(body)), dialect, rows[number][0], number > 0)


def _could_be_header(cells: list[str]) -> bool:
    return all(len(cell) <= _NAME_CHARACTERS and "\n" not in cell.strip() for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _column_names(header: list[str], where: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{where}: {count} columns are named {field_name(name)}. Rename all but one.")
    return names
