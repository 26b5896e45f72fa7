"""Tables of keys, logits and labels in .npz and Parquet files. Nothing is unpickled."""

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from byheart.data.paths import find_files
from byheart.errors import InputError, field_name, first_line
from byheart.files import publishing
from byheart.resmem.formulas import Array
from byheart.resmem.rows import check_lengths

_NAMES = {
    "keys": ["keys", "embeddings", "embedding", "key"],
    "logits": ["logits", "logit"],
    "labels": ["labels", "label", "targets", "target", "y"],
    "ids": ["ids", "id"],
}
_PREDICTIONS = {"id", "prompt", "prediction", "base_prediction", "probabilities", "scores"}
_PREDICTIONS |= {"neighbor_ids", "neighbor_weights"}


def read_rows(paths: Sequence[str | os.PathLike[str]], *, labelled: bool = True) -> dict[str, Array]:
    """The "keys", "logits", "labels" if `labelled`, and "ids" if there are any, of all the files in order."""
    files = [path for path, named in find_files(paths, split=None)[0] if named or not path.name.startswith("_")]
    needed = ["keys", "logits", "labels"] if labelled else ["keys", "logits"]
    tables = [_read(path, needed) for path in files]
    if not tables:
        raise InputError("No data was given. Name a .npz or Parquet file with keys, logits and labels.")
    forms = [{name: (each.shape[1:], each.dtype.kind == "U") for name, each in table.items()} for table in tables]
    for path, form in zip(files, forms, strict=True):
        if form != forms[0]:
            raise InputError(f"{path} and {files[0]} differ in their columns or widths. Give files of one model.")
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _read(path: Path, needed: list[str]) -> dict[str, Array]:
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"PAR1" and not start.startswith(b"PK"):
        raise InputError(f"{path} is neither a .npz nor a Parquet file. For a corpus of text, pass --model.")
    try:
        if start == b"PAR1":
            table = pq.read_table(path)
            found = _columns(table.column_names, lambda name: _from_arrow(table[name], name, path), needed, path)
        else:
            with np.load(path) as archive:
                found = _columns(archive.files, lambda name: np.atleast_1d(archive[name]), needed, path)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException) as error:
        cause = "it holds Python objects" if "pickle" in str(error) else first_line(error)
        raise InputError(f"Cannot read {path} ({cause}). Write it again, with plain numbers.") from error
    check_lengths(found, path)
    return found


def _columns(names: list[str], read: Any, needed: list[str], path: Path) -> dict[str, Array]:
    found, lowered = {}, {name.strip().lower(): name for name in names}
    for wanted in [*needed, "ids"]:
        for alias in _NAMES[wanted]:
            matches = {name: re.fullmatch(rf"{alias}_?(\d+)", lower) for lower, name in lowered.items()}
            numbered = {int(match[1]): name for name, match in matches.items() if match}
            if alias in lowered:
                found[wanted] = read(lowered[alias])
            elif numbered and wanted in ("keys", "logits"):
                if len(numbered) != max(numbered) - min(numbered) + 1:
                    raise InputError(f"{path} has gaps in the numbers of its {alias} columns. Give all of them.")
                found[wanted] = np.column_stack([read(numbered[number]) for number in sorted(numbered)])
            if wanted in found:
                break
        if wanted not in found and wanted in needed:
            held = ", ".join(map(field_name, names[:12]))
            raise InputError(f"{path} has no {wanted}: it holds {held}. Name that array {wanted!r}.")
    return found


def _from_arrow(column: Any, name: str, path: Path) -> Array:
    column = column.combine_chunks()
    if isinstance(column.type, pa.UuidType):
        column = pa.array([each and str(each) for each in column.to_pylist()], pa.string())
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise InputError(f"{path}: row {row} (from 0) has no {name}. Drop or fill such rows.")
    if not pa.types.is_nested(column.type):
        values = column.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "O" and not all(isinstance(each, str) for each in values):
            raise InputError(f"{path}: the column {name} holds {column.type}. Cast it to numbers or strings.")
        return values.astype(str) if values.dtype.kind == "O" else values
    widths = pc.list_value_length(column).unique().to_pylist()
    if len(widths) > 1:
        raise InputError(f"{path}: the {name} of its rows differ in length ({widths[0]} and {widths[1]}). Fix them.")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), max(widths, default=1))


def check_output(path: Path, inputs: Sequence[str | os.PathLike[str]]) -> None:
    """Only earlier predictions, with nothing added to them, are written over."""
    if path.suffix.lower() not in (".npz", ".parquet"):
        raise InputError(f"Cannot tell what kind of file {path} should be. End --out with .parquet or .npz.")
    if not path.exists():
        return
    with suppress(OSError, zipfile.BadZipFile, pa.ArrowException):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy") for name in archive.namelist()}
        else:
            names = set(pq.read_schema(path).names)
        is_input = any(path.samefile(each.path) for each in find_files(inputs, split=None)[0])
        if {"base_prediction"} <= names <= _PREDICTIONS and not is_input:
            return
    raise InputError(f"{path} exists and holds more than predictions, so it is left alone. Choose another --out.")


def write_rows(path: Path, columns: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with publishing(path, locked=False) as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, **columns)
        else:
            pq.write_table(pa.table({name: _to_arrow(each) for name, each in columns.items()}), file)


def _to_arrow(array: Array) -> Any:
    return pa.array(array) if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])
