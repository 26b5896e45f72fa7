"""Writing and reading Parquet tables a piece at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from byheart.files import publish_json, publishing
from byheart.runs.run import SUMMARY, Run, damaged, table_path, upgraded_table

_BATCH_ROWS = 65_536


def publish_table(path: Path, schema: pa.Schema, pieces: Iterable[pa.Table], *, locked: bool = True) -> None:
    with (
        publishing(path, locked=locked) as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for piece in pieces:
            writer.write_table(piece.select(schema.names).cast(schema))


def finish(folder: Path, summary: dict[str, Any], tables: dict[str, pa.Table]) -> None:
    """Publish tables that fit in memory, and then the summary that marks the run as finished."""
    for name, table in tables.items():
        publish_table(folder / f"{name}.parquet", table.schema, [table])
    publish_json(folder / SUMMARY, summary | {"tables": list(tables)})


def read_pieces(path: Path, columns: list[str] | None = None, rows: int = _BATCH_ROWS) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for group in range(file.num_row_groups):  # reading several at once holds all of them
                for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                    yield pa.Table.from_batches([batch])
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from error


def read_whole(parts: list[Path], columns: list[str] | None = None) -> pa.Table:
    return pa.concat_tables(piece for part in parts for piece in read_pieces(part, columns))


def table_pieces(run: Run, name: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """One of a run's tables, a piece at a time."""
    if (table := upgraded_table(run, name)) is None:
        yield from read_pieces(table_path(run, name), columns)
    elif len(table):
        yield table.select(columns or table.column_names)


def with_columns(table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    """The table with these columns added, or put in place of those of the same names."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def column_names(path: Path) -> list[str]:
    return pq.read_schema(path).names


class Feed:
    """One column of a job's parts, handed out in whatever amounts are asked for."""

    def __init__(self, parts: list[Path], column: str) -> None:
        self._pieces = (piece[column].to_numpy() for part in parts for piece in read_pieces(part, [column]))
        self._waiting: Any = ()

    def take(self, rows: int) -> Any:
        while len(self._waiting) < rows:
            more = next(self._pieces)
            self._waiting = np.concatenate([self._waiting, more]) if len(self._waiting) else more
        taken, self._waiting = self._waiting[:rows], self._waiting[rows:]
        return taken
