import numpy as np
import pytest
import torch
from pictures import noise
from torchvision.transforms.v2 import functional as reference

from byheart.vision.augmentations import DRAWS, PRESETS, Augmentation, augmented, plain_views, views_of

SHAPE = (3, 12, 12)


def view(image, how, **chosen):
    """One view. Unless `chosen` says otherwise, of the whole image and with no change."""
    draws = {"area": 1, "ratio": 0.5, "down": 0, "across": 0, "mirror": 1, "invert": 1, "jitter": 0}
    draws |= {"brightness": 0.5, "contrast": 0.5, "saturation": 0.5, "hue": 0.5, "grey": 1}
    return augmented(image[None], torch.tensor([*(draws | chosen).values()]).float().view(1, 1, DRAWS), how, SHAPE)[0]


@pytest.mark.parametrize("side", [5, 12, 31])
def test_resizing_equals_torch(side):
    images = noise(2, size=side)
    expected = torch.nn.functional.interpolate(images, size=12, mode="bilinear", antialias=True)
    torch.testing.assert_close(plain_views(list(images), SHAPE), expected, atol=1e-5, rtol=0)


def test_a_wide_image_is_cropped_not_squeezed():
    image = noise(1, size=20)[0, :, :12]
    torch.testing.assert_close(plain_views([image], SHAPE)[0], image[:, :, 4:16])


def test_crops_and_flips():
    image, how = noise(1, size=24)[0], Augmentation(0.25, vertical_flip=0.5)
    torch.testing.assert_close(view(image, how, area=0, down=1), image[:, 12:, :12])
    torch.testing.assert_close(view(image, how, area=0, across=1, mirror=0, invert=0), image[:, :12, 12:].flip(1, 2))


def test_the_corner_is_the_lower_left_one():
    image = noise(1, size=40)[0]
    torch.testing.assert_close(plain_views([image], SHAPE, corner=True)[0], image[:, 28:, :12])


@pytest.mark.parametrize("change", ["brightness", "contrast", "saturation"])
def test_jitter_equals_torchvision(change):
    image = noise(1)[0]
    expected = getattr(reference, f"adjust_{change}")(image, 1.4)
    torch.testing.assert_close(view(image, PRESETS["simclr"], **{change: 0.75}), expected, atol=1e-3, rtol=0)


def test_grey_equals_torchvision_and_hue_keeps_it():
    image = 0.4 + noise(1)[0] / 5
    grey, turned = reference.rgb_to_grayscale(image, 3), view(image, PRESETS["simclr"], hue=1)
    torch.testing.assert_close(view(image, PRESETS["simclr"], grey=0), grey, atol=1e-3, rtol=0)
    torch.testing.assert_close(reference.rgb_to_grayscale(turned, 3), grey, atol=1e-3, rtol=0)
    assert (turned - image).abs().max() > 0.05


@pytest.mark.parametrize("preset", PRESETS)
def test_views_depend_on_seed_and_id_alone(preset):
    image, others = noise(1)[0], [noise(1, 1, size=30)[0], noise(1, 2, channels=1)[0]]
    alone = views_of([image], [7], preset, 5, 0, SHAPE)
    torch.testing.assert_close(views_of([*others, image], [0, 1, 7], preset, 5, 0, SHAPE)[10:], alone)
    assert len(np.unique(alone, axis=0)) == 5 and 0 <= alone.min() < alone.max() <= 1 + 1e-6
    assert not any(
        torch.allclose(views_of([image], [id], preset, 5, seed, SHAPE), alone) for id, seed in [(8, 0), (7, 1)]
    )
