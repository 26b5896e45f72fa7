"""The token ids in the shards of a Hugging Face dataset, found where they lie."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.arrow_files import mapped_batches
from byheart.data.records import Reading
from byheart.data.token_formats import TokenFile, ends_by

_MASKED_BY = {"attention_mask": 0, "labels": -100, "completion_mask": 0, "assistant_masks": 0}


def arrow_tokens(path: Path, reading: Reading) -> TokenFile | None:
    """None unless every row has `input_ids` and nothing masks them."""
    ranges, lengths, dtype = [], [np.empty(0, np.int64)], "<i4"
    with mapped_batches(path) as (address, batches):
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
