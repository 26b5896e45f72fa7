"""The shards of a Hugging Face dataset that save_to_disk wrote: as records, or as token ids where they lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.records import Reading, Record
from byheart.data.token_formats import TokenFile, ends_by
from byheart.errors import InputError, first_line

_MASKED_BY = {"attention_mask": 0, "labels": -100, "completion_mask": 0, "assistant_masks": 0}


@contextmanager
def _batches(path: Path) -> Iterator[tuple[int, Iterator[Any]]]:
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
    with _batches(path) as (_, batches):
        number = 0
        for batch in batches:
            batch.validate(full=True)
            for row in batch.select(
                [each.name for each in batch.schema if not pa.types.is_temporal(each.type)]
            ).to_pylist():
                yield Record(number := number + 1, row)


def arrow_tokens(path: Path, reading: Reading) -> TokenFile | None:
    """None unless every row has `input_ids` and nothing masks them."""
    ranges, lengths, dtype = [], [np.empty(0, np.int64)], "<i4"
    with _batches(path) as (address, batches):
        for batch in batches:
            batch.validate(full=True)
            ids = _values(batch, "input_ids")
            if ids is None or batch["input_ids"].null_count or ids.null_count:
                return None
            if any(
                (values := _values(batch, name)) is not None and pc.any(pc.equal(values.cast("int64"), masked)).as_py()
                for name, masked in _MASKED_BY.items()
            ):
                return None
            lengths.append(pc.list_value_length(batch["input_ids"]).to_numpy())
            if len(ids):
                flat = ids.to_numpy()
                offset, dtype = flat.ctypes.data - address, flat.dtype.str
                if not 0 <= offset <= path.stat().st_size - flat.nbytes:  # it was compressed
                    return None
                ranges.append((str(path), offset, flat.nbytes))
    ends = np.cumsum(np.concatenate(lengths))
    return TokenFile(path, "arrow", dtype, ranges, ends_by(path, reading, lambda _: ends))


def _values(batch: Any, name: str) -> Any:
    """All the numbers of a column of lists of integers, or None if it is not one."""
    if batch.schema.get_field_index(name) < 0 or not hasattr(kind := batch[name].type, "value_type"):
        return None
    return batch[name].flatten() if pa.types.is_nested(kind) and pa.types.is_integer(kind.value_type) else None
