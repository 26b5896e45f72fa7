"""The token ids in the shards of a Hugging Face dataset, found where they lie."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from byheart.data.readers.arrow_files import mapped_batches
from byheart.data.records import Reading
from byheart.data.tokens.formats import TokenFile, ends_by

_PROSE = "[^!-~]"  # no id, tag or address has such a character


def arrow_tokens(path: Path, reading: Reading) -> TokenFile | None:
    """None unless every row has `input_ids` and no other column says how to read them."""
    ranges, lengths, dtype = [], [np.empty(0, np.int64)], "<i4"
    with mapped_batches(path) as (address, batches):
        for batch in batches:
            ids = _values(batch, "input_ids")
            if ids is None or batch["input_ids"].null_count or ids.null_count:
                return None
            if not all(
                _says_nothing(name, column) for name, column in zip(batch.schema.names, batch.columns, strict=True)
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


def _says_nothing(name: str, column: Any) -> bool:
    """Text, masks and the boundaries in a packed row are for the reader of records."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return not pc.any(pc.match_substring_regex(column, _PROSE)).as_py()
    if name in ("input_ids", "token_type_ids", "special_tokens_mask") or not pa.types.is_nested(column.type):
        return True
    if not hasattr(column.type, "value_type") or not pa.types.is_integer(column.type.value_type):
        return False
    values = column.flatten().to_numpy(zero_copy_only=False)
    if name == "labels":
        return bool((values >= 0).all())
    return "mask" in name and bool((values == 1).all())


def _values(batch: Any, name: str) -> Any:
    """All the numbers of a column of lists of integers, or None if it is not one."""
    if batch.schema.get_field_index(name) < 0 or not hasattr(kind := batch[name].type, "value_type"):
        return None
    return batch[name].flatten() if pa.types.is_nested(kind) and pa.types.is_integer(kind.value_type) else None
