"""Records that hold token ids: their padding, their loss mask, and the examples that were packed into one."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.chat.shapes import is_blank, lowercase_keys
from byheart.data.marks import Marked, with_loss_mask
from byheart.data.records import Source
from byheart.errors import InputError

Ids = NDArray[np.int64]

_MASKS = {"labels": -100, "completion_mask": 0, "assistant_masks": 0, "loss_mask": 0}  # -> the value that masks
_IDS_AS_TEXT = re.compile(r"[\[(]?[-\d\s,]*[\])]?", re.ASCII)

TOKEN_FIELDS = {"input_ids", "attention_mask", "position_ids", "seq_lengths", *_MASKS}


def token_ids(value: Any) -> Ids | None:
    """`value` as a flat array of integers, or None if it is anything else."""
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return ids.astype(np.int64) if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size) else None


def parse_ids(value: Any, name: str, where: str) -> Any:
    """A table's cell holds a list as text: "[1, 2]" or "[1 2]"."""
    if not isinstance(value, str):
        return value
    value = value.replace("True", "1").replace("False", "0").replace("true", "1").replace("false", "0")
    if not _IDS_AS_TEXT.fullmatch(value.strip()):
        raise InputError(f"{where}: {name} holds text, not token ids. Write them as [1, 2, 3].")
    return [int(number) for number in re.findall(r"-?\d{1,30}", value)]


def split_examples(ids: Ids, row: Mapping[Any, Any], source: Source, where: str) -> list[Ids | Marked]:
    """Padding was never trained on, and a run of it would pass for memorized text."""
    values = lowercase_keys(row)
    trained = np.ones(len(ids), bool)
    for name, masked in _MASKS.items():
        if (mask := _numbers(values, name, where, len(ids))) is not None:
            trained &= mask != masked
    attention = _numbers(values, "attention_mask", where, len(ids))
    kept = np.ones(len(ids), bool) if attention is None else attention != 0
    if not kept.all():
        source.note("padding marked by attention_mask was left out")
    edges = [0, *_example_starts(values, attention, kept, where), len(ids)]
    if len(edges) > 2:
        source.note("packed rows were split into their examples")
    return [with_loss_mask(ids[a:b][kept[a:b]], trained[a:b][kept[a:b]]) for a, b in pairwise(edges)]


def _example_starts(row: dict[str, Any], attention: Any, kept: NDArray[np.bool_], where: str) -> list[int]:
    """Where a packed example begins that could not attend to those before it."""
    real = np.flatnonzero(kept)
    if (lengths := _numbers(row, "seq_lengths", where)) is not None:
        if (lengths < 0).any() or lengths.sum() not in (len(kept), len(real)):
            raise InputError(f"{where}: seq_lengths does not add up to input_ids. Fix or remove it.")
        starts = np.cumsum(lengths[lengths > 0], dtype=np.int64)[:-1]
        return (starts if lengths.sum() == len(kept) else real[starts]).tolist()
    if attention is not None and attention.max() > 1:  # LLaMA-Factory numbers the examples
        return real[1:][np.diff(attention[real]) != 0].tolist()
    if (positions := _numbers(row, "position_ids", where, len(kept))) is not None:
        return real[1:][np.diff(positions[real]) < 0].tolist()
    return []


def _numbers(row: dict[str, Any], name: str, where: str, length: int | None = None) -> NDArray[Any] | None:
    """A field's numbers, checked against `length`. None if the field is absent, or holds a class label."""
    value: Any = row.get(name)
    if isinstance(value, str) and (name != "labels" or value.lstrip().startswith("[")):
        value = parse_ids(value, name, where)
    if is_blank(value) or isinstance(value, str | int | float | np.generic):
        return None
    try:
        numbers = np.asarray(value)
    except (ValueError, TypeError):
        numbers = np.asarray(None)
    if numbers.ndim != 1 or numbers.dtype.kind not in "biuf":
        raise InputError(f"{where}: {name} is not a flat list of numbers. Fix or remove {name}.")
    if length is not None and len(numbers) != length:
        raise InputError(f"{where}: {name} and input_ids differ in length. Fix or remove {name}.")
    return numbers
