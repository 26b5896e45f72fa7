"""The folder of a trained pair: its split, its copy of the images, and its two encoders."""

import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from byheart import progress
from byheart.data.images.arrays import read_arrays
from byheart.data.images.dataset import Images
from byheart.data.images.pixels import Pixels
from byheart.errors import InputError
from byheart.files import publishing
from byheart.runs.run import Run, read_manifest
from byheart.vision.augmentations import Shape, plain_bytes
from byheart.vision.settings import PairSettings

COMMAND = "vision train-pair"
IMAGES = "images.npy"
ENCODERS = "encoders"
SPLIT = pa.schema([("image", pa.int64()), *((name, pa.string()) for name in ("set", "name", "label"))])
TRAINED_ON = {"encoder": ["candidate", "shared"], "reference": ["independent", "shared"]}
ROLES = list(TRAINED_ON)


class Pair:
    """It is also the `Source` of its `images`, which keep the numbers that they had before the split."""

    def __init__(self, folder: Path, split: pa.Table) -> None:
        self.folder, self._sets = folder, np.array(split["set"].to_pylist())
        self.encoder, self.reference = (folder / ENCODERS / name for name in ROLES)
        self.pixels = read_arrays(folder / IMAGES)[0]  # uint8, in the order of the split table
        self.counts = Counter(self._sets.tolist())
        self._ids = split["image"].to_numpy()
        self._row_of = {image: row for row, image in enumerate(self._ids.tolist())}
        self._names, self._labels = split["name"].to_pylist(), split["label"].to_pylist()

    @classmethod
    def at(cls, given: Any) -> Self | None:
        """The pair that `given` is or names, if it does."""
        folder = given.path if isinstance(given, Run) else given
        if not isinstance(folder, str | os.PathLike) or not (manifest := read_manifest(Path(folder).expanduser())):
            return None
        if manifest["command"] != COMMAND:
            raise InputError(
                f"{folder} is a run of byheart {manifest['command']}, not an encoder. Give a pair, or a folder "
                f"inside a run's {ENCODERS}/ folder."
            )
        run = Run.open(folder)
        return cls(run.path, run.table("split"))

    def rows(self, *sets: str) -> Any:
        return np.flatnonzero(np.isin(self._sets, sets))

    def images(self, *sets: str) -> Images:
        ids = sorted(self._ids[self.rows(*sets)].tolist())
        return Images(f"the {' and '.join(sets)} images of {self.folder}", self, ids, len(ids))

    def name(self, image: int) -> str:
        return self._names[self._row_of[image]]

    def load(self, image: int, side: int | None) -> tuple[Pixels, Any]:
        return self.pixels[self._row_of[image]] / np.float32(255), self._labels[self._row_of[image]]

    def content(self, image: int) -> bytes:
        return self.pixels[self._row_of[image]].tobytes() + repr(self._labels[self._row_of[image]]).encode()


def set_sizes(total: int, settings: PairSettings) -> dict[str, int]:
    candidates = settings.candidates or max(2, total // 10)
    extra = settings.extra or max(candidates, total // 10)
    sizes = {"candidate": candidates, "independent": candidates, "extra": extra, "shared": settings.shared or 0}
    _check_enough(total, sum(sizes.values()))
    return sizes


def _check_enough(total: int, needed: int) -> None:
    if total < needed:
        raise InputError(
            f"The split needs {needed:,} distinct, readable images, and there are {total:,}. "
            "Lower --candidates, --shared or --extra."
        )


def write_split(images: Images, shape: Shape, settings: PairSettings, folder: Path) -> tuple[pa.Table, dict[str, int]]:
    """Split the images into the four sets and store them at their training size. Also counts those left out.

    A copy of an earlier image is left out, or an encoder could train on an image that it is meant not to see.
    """
    sizes = set_sizes(len(images), settings)
    roles = [role for role, size in sizes.items() for _ in range(size)]
    wanted = len(images) if settings.shared is None else len(roles)
    order = np.argsort(np.random.PCG64(settings.split_seed).random_raw(len(images)), kind="stable")
    rows: list[dict[str, Any]] = []
    seen, left_out = set(), {"corrupt": 0, "copies": 0}
    with publishing(folder / IMAGES) as file, progress.step("Splitting the images", wanted) as advance:
        _write_header(file, 0, shape)
        for picture in images.take(order).pictures(settings.size, warn=True):
            if picture.pixels is None:
                left_out["corrupt"] += 1
                continue
            content = plain_bytes(picture.pixels, shape).numpy().tobytes()
            if (digest := hashlib.sha256(content).digest()) in seen:
                left_out["copies"] += 1
                continue
            seen.add(digest)
            file.write(content)
            role = roles[len(rows)] if len(rows) < len(roles) else "shared"
            rows.append({"image": picture.image, "set": role, "name": picture.name, "label": picture.label})
            advance(1)
            if len(rows) == wanted:
                break
        _check_enough(len(rows), len(roles))
        file.seek(0)
        _write_header(file, len(rows), shape)
    return pa.Table.from_pylist(rows, SPLIT), left_out


def _write_header(file: Any, count: int, shape: Shape) -> None:
    # NumPy pads the header so that the first dimension can grow in place.
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)})
