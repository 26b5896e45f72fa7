"""Augmented views, computed in batches from random numbers that are seeded per image."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from byheart.data.images.pixels import Pixels
from byheart.errors import InputError, first_line

DRAWS = 12  # uniform numbers that decide one view

Shape = tuple[int, int, int]

_LUMA = [0.299, 0.587, 0.114]
_YIQ = torch.tensor([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], dtype=torch.float64, device="cpu")
_DEJA_VU_CORNER = 0.3


@dataclass(frozen=True)
class Augmentation:
    """A random crop and flip; then colour jitter and greyscale, with the probabilities `jitter` and `grey`."""

    min_area: float
    jitter: float = 0.0
    strength: float = 0.0  # brightness, contrast and saturation change by up to this share
    hue: float = 0.0  # in turns
    grey: float = 0.0
    vertical_flip: float = 0.0


PRESETS = {
    "simclr": Augmentation(0.08, jitter=0.8, strength=0.8, hue=0.2, grey=0.2),
    "strong": Augmentation(0.08, jitter=0.9, strength=0.9, hue=0.2, grey=0.5, vertical_flip=0.5),
    "weak": Augmentation(0.2, jitter=1.0, strength=0.4),
    "crop": Augmentation(0.2),
}


def views_of(pixels: Sequence[Tensor], ids: Sequence[int], augment: Any, count: int, seed: int, shape: Shape) -> Tensor:
    """`count` views of each image, as (images x count, C, H, W). They depend only on the seed and the image's id."""
    if callable(augment):
        pairs = zip(pixels, ids, strict=True)
        return torch.cat([_custom_views(each, augment, [seed, image], count, shape) for each, image in pairs])
    if augment == "none":
        return plain_views(pixels, shape).repeat_interleave(count, 0)
    draws = np.stack([np.random.Generator(np.random.PCG64([seed, image])).random((count, DRAWS)) for image in ids])
    drawn = torch.from_numpy(draws).float()
    return torch.cat([augmented(each, drawn[rows], PRESETS[augment], shape) for rows, each in _batches(pixels, shape)])


def plain_views(pixels: Sequence[Tensor], shape: Shape, corner: bool = False) -> Tensor:
    """The centre crop of each image, or its lower left corner, resized to `shape`."""
    views = []
    for _, batch in _batches(pixels, shape):
        height, width = batch.shape[2:]
        scale = min(height / shape[1], width / shape[2])
        tall, wide = scale * shape[1], scale * shape[2]
        box = [(height - tall) / 2, tall, (width - wide) / 2, wide]
        if corner:
            box = [(1 - _DEJA_VU_CORNER) * height, _DEJA_VU_CORNER * height, 0, _DEJA_VU_CORNER * width]
        elif batch.shape[1:] == shape:
            views.append(batch)
            continue
        views.append(_resample(batch, batch.new_tensor(box).expand(len(batch), 1, 4), shape))
    return torch.cat(views)


def plain_bytes(pixels: Pixels, shape: Shape) -> Tensor:
    """One image's centre crop, (C, H, W), in uint8."""
    return (plain_views([torch.from_numpy(pixels)], shape)[0].clamp(0, 1) * 255).round().byte()


def augmented(batch: Tensor, draws: Tensor, preset: Augmentation, shape: Shape) -> Tensor:
    """Views of images (N, C, H, W), one for each row of `draws` (N, views, DRAWS)."""
    area, ratio, down, across, mirror, invert = draws[..., :6].unbind(-1)
    height, width = batch.shape[2:]
    area = (preset.min_area + (1 - preset.min_area) * area) * height * width
    ratio = (4 / 3) ** (2 * ratio - 1)
    tall, wide = (area / ratio).sqrt().clamp(max=height), (area * ratio).sqrt().clamp(max=width)
    top, left = down * (height - tall), across * (width - wide)
    invert, mirror = invert < preset.vertical_flip, mirror < 0.5  # a box of negative size flips the crop
    boxes = [top + invert * tall, tall.where(~invert, -tall), left + mirror * wide, wide.where(~mirror, -wide)]
    views = _resample(batch, torch.stack(boxes, -1), shape)
    return _recolour(views, draws[..., 6:].flatten(0, 1), preset) if preset.jitter else views


def _resample(batch: Tensor, boxes: Tensor, shape: Shape) -> Tensor:
    """Boxes (N, views, [top, height, left, width]) scaled to `shape`, as two matrix products."""
    count, channels, height, width = batch.shape
    rows = _weights(boxes[..., 0], boxes[..., 1], height, shape[1])
    columns = _weights(boxes[..., 2], boxes[..., 3], width, shape[2])
    partial = (rows.flatten(1, 2)[:, None] @ batch).view(count, channels, -1, shape[1], width).transpose(1, 2)
    return (partial.flatten(2, 3) @ columns.mT).view(-1, channels, *shape[1:])


def _weights(start: Tensor, extent: Tensor, inputs: int, outputs: int) -> Tensor:
    """Bilinear weights (..., outputs, inputs), widened against aliasing where the image shrinks."""
    step = extent[..., None, None] / outputs
    centres = start[..., None, None] + step * (torch.arange(outputs, device=start.device)[:, None] + 0.5)
    distance = (centres - (torch.arange(inputs, device=start.device) + 0.5)).abs_()
    weights = distance.div_(-step.abs().clamp(min=1)).add_(1).clamp_(min=0)
    return weights.div_(weights.sum(-1, keepdim=True))


def _recolour(views: Tensor, draws: Tensor, preset: Augmentation) -> Tensor:
    changes = (draws[:, :1] < preset.jitter) * (2 * draws[:, 1:5] - 1)
    brightness, contrast, saturation = (1 + preset.strength * changes[:, :3]).T[..., None, None, None]
    views.mul_(brightness).clamp_(0, 1)
    level = views.mean((2, 3))
    level = (level @ level.new_tensor(_LUMA) if views.shape[1] == 3 else level.mean(1))[:, None, None, None]
    views.mul_(contrast).add_((1 - contrast) * level).clamp_(0, 1)
    if views.shape[1] != 3:
        return views
    # In YIQ, saturation scales the two colour axes, hue rotates them, and grey drops them.
    angle, scale = 2 * math.pi * preset.hue * changes[:, 3], saturation.flatten() * (draws[:, 5] >= preset.grey)
    turn = torch.eye(3, device=views.device).repeat(len(views), 1, 1)
    turn[:, 1, 1] = turn[:, 2, 2] = scale * angle.cos()
    turn[:, 1, 2], turn[:, 2, 1] = -scale * angle.sin(), scale * angle.sin()
    mixing = _YIQ.inverse().to(views) @ turn @ _YIQ.to(views)
    return (mixing @ views.flatten(2)).view_as(views).clamp_(0, 1)


def _batches(pixels: Sequence[Tensor], shape: Shape) -> Iterator[tuple[list[int], Tensor]]:
    """Consecutive images of one shape: their indices, and their stack with the wanted channels."""
    for _, run in groupby(range(len(pixels)), lambda index: pixels[index].shape):
        indices = list(run)
        yield indices, _with_channels(torch.stack([pixels[index] for index in indices]), shape[0])


def _with_channels(batch: Tensor, channels: int) -> Tensor:
    if batch.shape[1] in (1, channels):
        return batch.expand(-1, channels, -1, -1)
    if (batch.shape[1], channels) != (3, 1):
        raise InputError(f"An image has {batch.shape[1]} channels, and {channels} are needed. Convert the images.")
    return (batch * batch.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)


def _custom_views(pixels: Tensor, augment: Callable[[Tensor], Any], key: list[int], count: int, shape: Shape) -> Tensor:
    pixels = _with_channels(pixels[None], shape[0])[0]
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    # The user's transform may draw from any global generator, so each is seeded, and restored afterwards.
    with torch.random.fork_rng([]), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            views = [torch.as_tensor(augment(pixels.clone()), dtype=torch.float32) for _ in range(count)]
            return plain_views(views, shape)
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(
                f"The augmentation failed ({first_line(error)}). It must take one image, as a float tensor "
                "C x H x W from 0 to 1, and return one."
            ) from error
