"""Images and labels from .npy, .npz and IDX files. Nothing is unpickled."""

import math
import os
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.readers.streams import head, open_bytes
from byheart.errors import InputError, first_line

Array = NDArray[Any]

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IMAGE_KEYS = ["images", "x"]
_LABEL_KEYS = ["labels", "y", "targets"]


def arrays_at(name: str | os.PathLike[str]) -> tuple[Array, Array | None] | None:
    """`read_arrays` for a name such as "images.npy" or "mnist.npz:x_train". None if it is no file of arrays."""
    name = os.path.expanduser(name)
    found = re.fullmatch(r"(.*\.npz):([^/]+)", name, re.IGNORECASE)
    path, key = (Path(found[1]), found[2]) if found else (Path(name), None)
    holds_arrays = path.is_file() and (path.suffix.lower() in (".npy", ".npz") or _is_idx(path))
    return read_arrays(path, key) if holds_arrays else None


def _is_idx(path: Path) -> bool:
    start = head(path)
    return len(start) > 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 1 <= start[3] <= 4


def read_arrays(path: Path, key: str | None = None) -> tuple[Array, Array | None]:
    """The file's main array, and the labels that go with it, if there are any."""
    if path.suffix.lower() not in (".npy", ".npz"):
        partner = path.with_name(re.sub(r"images(.)idx3", r"labels\1idx1", path.name))
        return _read_idx(path), _read_idx(partner) if partner != path and partner.exists() else None
    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded, None
        with loaded:
            return _from_archive(loaded, path, key)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is no array of numbers" if "pickle" in str(error) else first_line(error)
        raise InputError(f"Cannot read {path} ({cause}). Save it again with numpy.save or numpy.savez.") from error


def _from_archive(archive: Any, path: Path, key: str | None) -> tuple[Array, Array | None]:
    names = {name.lower(): name for name in archive.files}
    if key is None:
        candidates = [names[name] for name in _IMAGE_KEYS if name in names][:1]
        candidates = candidates or [name for name in archive.files if archive[name].ndim >= 3]
        key = candidates[0] if len(candidates) == 1 else None
    if key is None or key not in archive.files:
        raise InputError(f"{path} holds {', '.join(archive.files)}. Name the images among them, as {path}:NAME.")
    # x_train goes with y_train, and train_images with train_labels.
    partner = re.sub(r"(?<![a-z])x(?![a-z])", "y", key.lower()).replace("images", "labels")
    label_keys = [partner, *_LABEL_KEYS] if key.lower() in _IMAGE_KEYS or len(names) == 2 else [partner]
    labels = [names[name] for name in label_keys if name in names and names[name] != key]
    return archive[key], archive[labels[0]] if labels else None


def _read_idx(path: Path) -> Array:
    with open_bytes(path) as stream:
        content = stream.read()
    try:
        dtype, start = np.dtype(_IDX_TYPES[content[2]]), 4 + 4 * content[3]
        shape = struct.unpack(f">{content[3]}I", content[4:start])
        if len(content) == start + math.prod(shape) * dtype.itemsize:
            return np.frombuffer(content, dtype, offset=start).reshape(shape)
    except (KeyError, IndexError, struct.error):
        pass
    raise InputError(f"{path} is not a whole IDX file: its size does not fit its header. Copy it again.")
