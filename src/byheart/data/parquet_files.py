"""Records from Parquet files, streamed."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from byheart.data.records import Record, Source
from byheart.errors import InputError, first_line

_BATCH_ROWS = 256


def read_parquet(path: Path, source: Source) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20)
            # Times cannot hold text, and some of them have no Python form.
            columns = [each.name for each in table.schema_arrow if not pa.types.is_temporal(each.type)]
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(number, row)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{source.name} cannot be read as Parquet ({first_line(error)}). If it was cut short, "
            "copy it again; if it is compressed as a whole, unpack it first."
        ) from error
