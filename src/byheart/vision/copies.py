"""Recognizing training images by their pixels, whatever their names, labels and file formats."""

import functools
import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byheart.data.images.dataset import Images
from byheart.errors import InputError
from byheart.vision.augmentations import plain_bytes
from byheart.vision.pair import Pair


def without_copies(heldout: Images, used: Images, training: Images, pair: Pair | None, side: int) -> Images:
    """The held-out images that are no training images. All are read, for the size `side`, only if `used` has a copy."""
    seen = {_digest(each.pixels) for each in training.pictures(side) if each.pixels is not None}
    if pair:
        seen |= {_digest(pair.pixels[row] / np.float32(255)) for row in pair.rows("candidate", "independent", "shared")}

    @functools.cache
    def is_copy(image: int) -> bool:
        pixels = heldout.picture(image, side).pixels
        if pixels is not None and pair and _digest(plain_bytes(pixels, pair.pixels.shape[1:]).numpy() / 255) in seen:
            return True  # the original of an image that the pair stores resized
        return pixels is not None and _digest(pixels) in seen

    if not any(map(is_copy, used.ids)):
        return heldout
    unseen = [image for image in heldout.ids if not is_copy(image)]
    if len(unseen) < 2:
        raise InputError(
            f"{heldout.name}: {len(heldout) - len(unseen):,} of the {len(heldout):,} held-out images are training "
            "images, which leaves no control. Give at least two that no encoder saw as --heldout."
        )
    return replace(heldout, ids=unseen)


def _digest(pixels: NDArray[Any]) -> bytes:
    """Equal for an image in uint8 and in floats, and for a grey image in one channel or three."""
    levels = np.rint(pixels.clip(0, 1) * 65535).astype(np.uint16)
    if (levels == levels[0]).all():
        levels = levels[:1]
    return hashlib.blake2b(repr(levels.shape).encode() + levels.tobytes(), digest_size=12).digest()
