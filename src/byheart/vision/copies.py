"""Recognizing training images by their pixels, whatever their names, labels and file formats."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.images.dataset import Images
from byheart.data.images.pixels import Pixels
from byheart.vision.augmentations import Shape, plain_bytes


class TrainingImages:
    def __init__(self, side: int) -> None:
        """`side` is the size that the images are read for."""
        self._side = side
        self._digests: set[bytes] = set()
        self._resized_to: Shape | None = None

    def add(self, images: Images) -> None:
        self._digests |= {_digest(each.pixels) for each in images.pictures(self._side) if each.pixels is not None}

    def add_resized(self, images: Iterable[NDArray[Any]]) -> None:
        """Images (C, H, W) in uint8 and of one shape, as a pair stores them. Their originals are recognized too."""
        for image in images:
            self._resized_to = image.shape
            self._digests.add(_digest(image / np.float32(255)))

    def among(self, images: Images) -> set[int]:
        """The numbers of those `images` that are copies."""
        pictures = images.pictures(self._side)
        return {each.image for each in pictures if each.pixels is not None and self._has(each.pixels)}

    def _has(self, pixels: Pixels) -> bool:
        if self._resized_to and _digest(plain_bytes(pixels, self._resized_to).numpy() / 255) in self._digests:
            return True
        return _digest(pixels) in self._digests


def _digest(pixels: NDArray[Any]) -> bytes:
    """Equal for an image in uint8 and in floats, and for a grey image in one channel or three."""
    levels = np.rint(pixels.clip(0, 1) * 65535).astype(np.uint16)
    if (levels == levels[0]).all():
        levels = levels[:1]
    return hashlib.blake2b(repr(levels.shape).encode() + levels.tobytes(), digest_size=12).digest()
