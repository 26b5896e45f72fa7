"""The shards of a Hugging Face dataset that save_to_disk wrote, as records."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from byheart.data.records import Record
from byheart.errors import InputError, first_line


@contextmanager
def mapped_batches(path: Path) -> Iterator[tuple[int, Iterator[Any]]]:
    """The address that the file is mapped at, and its batches, which point into it."""
    try:
        whole = pa.memory_map(str(path)).read_buffer()
        if whole[:6].to_pybytes() == b"ARROW1":
            reader = pa.ipc.open_file(whole)
            yield whole.address, map(reader.get_batch, range(reader.num_record_batches))
        elif whole[max(0, whole.size - 8) :].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0":
            raise ValueError("its end is missing")  # a stream that is cut between two batches would read as whole
        else:
            yield whole.address, iter(pa.ipc.open_stream(whole))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as Arrow ({first_line(error)}). If it was cut short, copy it again."
        ) from error


def read_arrow(path: Path) -> Iterator[Record]:
    with mapped_batches(path) as (_, batches):
        number = 0
        for batch in batches:
            batch.validate(full=True)
            for row in batch.select(
                [each.name for each in batch.schema if not pa.types.is_temporal(each.type)]
            ).to_pylist():
                yield Record(number := number + 1, row)
