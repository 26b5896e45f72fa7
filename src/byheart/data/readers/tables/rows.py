"""Records from the rows of a table, whether a CSV file or a sheet holds it."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from byheart.data.readers.tables.headers import Certainty, Header, Row, column_names, trimmed
from byheart.data.records import Record, Source
from byheart.errors import InputError, field_name


def table_records(rows: Iterator[Row], header: Header, source: Source, field: str | None) -> Iterator[Record]:
    """One record for each of the `rows` under the header. Cells stay as they were written."""
    line, titles = next(islice(rows, header.number, None))
    if header.certainty < Certainty.LIKELY:
        cause = "looks like data" if header.certainty == Certainty.DATA else "could be data"
        raise InputError(
            f"{source.at(line)}: the header is missing or in doubt, since this row {cause}. Add a first row that "
            "names the columns, such as: id,text. If this row is the header, name its text column with --field."
        )
    if header.number:
        source.note("the lines above the header were skipped")
    if header.hides_rows:
        source.doubt(f"The text above the header at {source.at(line)} was taken for a title, and may be records.")
    names, min_cells = column_names(titles, field), len(trimmed(titles))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{source.at(line)}: {count} columns are named {field_name(name)}. Rename all but one.")
    for line, cells in rows:
        if cells == titles and len(titles) > 1:  # files were joined
            continue
        if len(cells) < min_cells or len(trimmed(cells)) > len(titles):
            raise InputError(
                f"{source.at(line)}: the row has {len(cells)} cells and the header has {len(titles)}. "
                "Put text that holds the delimiter or a line break in double quotes, or remove the row."
            )
        yield Record(line, dict(zip(names, cells, strict=False)))
