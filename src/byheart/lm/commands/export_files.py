"""Writing an export as CSV, JSON Lines or Parquet."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from byheart.errors import InputError
from byheart.files import publishing
from byheart.runs.escapes import inert

_SUFFIXES = (".csv", ".jsonl", ".parquet")


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot tell what kind of file {path} should be. End --out with {', '.join(_SUFFIXES)}.")
    if path.exists():
        raise InputError(f"{path} exists, and is left alone. Choose another --out.")


def write_records(table: pa.Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with publishing(path, locked=False) as file:
        if path.suffix.lower() == ".parquet":
            pq.write_table(table, file)
        elif path.suffix.lower() == ".jsonl":
            file.writelines(json.dumps(row).encode() + b"\n" for row in table.to_pylist())
        else:
            text = io.StringIO()
            csv.writer(text).writerows([table.column_names, *(map(_cell, row.values()) for row in table.to_pylist())])
            file.write(text.getvalue().encode("utf-8-sig"))


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula. One that splits at ; or tabs makes more cells."""
    if not isinstance(value, str):
        return value
    shown = inert(re.sub(r"[\t\n\r]", " ", value))
    return re.sub(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""", r"\1'", shown)
