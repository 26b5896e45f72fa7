"""Checking encoders, images and settings against one another, before anything is scored."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from byheart import progress
from byheart.data.images.dataset import Images, open_images
from byheart.errors import InputError
from byheart.runs.executors import DeviceName
from byheart.stats import draw
from byheart.vision.augmentations import Shape, views_of
from byheart.vision.copies import TrainingImages
from byheart.vision.pair import ROLES, Pair
from byheart.vision.scored_encoder import ScoredEncoder
from byheart.vision.settings import ScoreSettings

_PUBLIC_IMAGES = 5000  # the most held-out images that Deja Vu searches
_SEEN_IMAGES = 20_000  # the most unscored training images that the held-out ones are compared with
_PAIR_SETS = {"images": "candidate", "heldout": "extra", "independent": "independent", "shared": "shared"}


@dataclass
class Setup:
    """Encoders and sets of images, checked and ready to score."""

    models: list[ScoredEncoder]  # the encoder, and the reference if there is one
    sets: dict[str, Images]  # "images", and the controls, which are no larger
    public: Images | None  # the labelled images among which Deja Vu finds neighbours
    settings: ScoreSettings
    dropped: int  # held-out images that are copies of training images
    random_split: bool  # the held-out images and the others come from one random split

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        found: dict[str, str | None] = dict.fromkeys([*ROLES, *_PAIR_SETS, "public", "augmentation"])
        found |= {name: each.encoder.fingerprint() for name, each in zip(ROLES, self.models, strict=False)}
        with progress.step("Reading the images"):
            found |= {name: images.fingerprint() for name, images in self.sets.items()}
            found["public"] = self.public.fingerprint() if self.public else None
        if callable(self.settings.augment):
            found["augmentation"] = hashlib.sha256(_example_views(self).numpy().round(4).tobytes()).hexdigest()
        return found

    def names(self) -> dict[str, str]:
        names = {name: each.encoder.name for name, each in zip(ROLES, self.models, strict=False)}
        return names | {name: images.name for name, images in self.sets.items()}


def sampled(images: Images, count: int, seed: int) -> Images:
    return images if count >= len(images) else images.take(draw(len(images), count, seed))


def prepare(
    encoder: Any,
    images: Any,
    reference: Any,
    heldout: Any,
    labels: Any,
    settings: ScoreSettings,
    out: Path,
    device: DeviceName | None = None,
) -> Setup:
    given = {"images": (images, labels), "heldout": (heldout, None)}
    sets = {name: open_images(*each, exclude=out) for name, each in given.items() if each[0] is not None}
    pair = Pair.at(encoder)
    random_split = bool(pair) and not sets
    if pair:
        if images is None:
            names = list(_PAIR_SETS)[: None if reference is None else 2]  # the last two are the pair's reference's
            sets = {name: pair.images(_PAIR_SETS[name]) for name in names if pair.counts[_PAIR_SETS[name]] > 1} | sets
        encoder, reference = pair.encoder, pair.reference if reference is None else reference
    if "images" not in sets:
        raise InputError("No images were given. Name them after the encoder; only a pair brings its own.")
    whole, count = sets, min(settings.sample or len(sets["images"]), len(sets["images"]))
    sets = {name: sampled(each, count, settings.seed) for name, each in whole.items()}
    shape, *_ = [each.usual_shape() for each in sets.values()]
    with progress.step("Loading the encoder"):
        models = [ScoredEncoder(each, shape, settings, device) for each in (encoder, reference) if each is not None]
    dropped, public = 0, None
    if heldout is not None:
        with progress.step("Comparing the held-out images with the training images"):
            seen = _training_images(sets["images"], whole["images"], pair, models[0].shape, settings.seed)
            unseen = _without_copies(whole["heldout"], seen, count, settings.seed)
        dropped, whole["heldout"] = len(whole["heldout"]) - len(unseen), unseen
        sets["heldout"] = sampled(unseen, count, settings.seed)
    if "heldout" in sets and reference is not None:
        public = sampled(whole["heldout"], _PUBLIC_IMAGES, settings.seed)
    settings = replace(settings, augment=settings.augment or models[0].encoder.intake.augment or "simclr")  # type: ignore[arg-type]
    setup = Setup(models, sets, public, settings, dropped, random_split)
    if callable(settings.augment):
        _check_custom_augmentation(setup)
    if reference is not None:
        models[0].check_matches(models[1])
        views = _example_views(setup)
        if settings.views < 2 or not (views - views[0]).any():
            raise InputError(
                "LayerMem compares different views of an image, so it needs augmentation. Pass a random "
                "--augment and --views 2 or more, or leave out --reference."
            )
    return setup


def _training_images(scored: Images, given: Images, pair: Pair | None, shape: Shape, seed: int) -> TrainingImages:
    seen = TrainingImages(max(shape[1:]))
    seen.add(replace(given, ids=sorted({*scored.ids, *sampled(given, _SEEN_IMAGES, seed).ids})))
    if pair:
        seen.add_resized(pair.pixels[row] for row in pair.rows("candidate", "independent", "shared"))
    return seen


def _without_copies(heldout: Images, seen: TrainingImages, count: int, seed: int) -> Images:
    """The held-out images that are no training images. All are read only if those to be used hold a copy."""
    used = {image for size in (count, _PUBLIC_IMAGES) for image in sampled(heldout, size, seed).ids}
    copies = seen.among(replace(heldout, ids=sorted(used)))
    if not copies:
        return heldout
    copies |= seen.among(replace(heldout, ids=[image for image in heldout.ids if image not in used]))
    if len(heldout) - len(copies) < 2:
        raise InputError(
            f"{heldout.name}: {len(copies):,} of the {len(heldout):,} held-out images are training images, which "
            "leaves no control. Give at least two that no encoder saw as --heldout."
        )
    return replace(heldout, ids=[image for image in heldout.ids if image not in copies])


def _check_custom_augmentation(setup: Setup) -> None:
    if not torch.equal(_example_views(setup), _example_views(setup)):
        raise InputError("The augmentation ignores the seed. Let it draw from torch, numpy.random or random.")
    shape = setup.models[0].shape
    black = views_of([torch.zeros(shape, dtype=torch.float32)], [0], setup.settings.augment, 32, 0, shape)
    if setup.models[0].encoder.intake.mean is not None and black.mean() < -0.2:
        raise InputError("The augmentation normalizes, and so does the encoder after it. Take Normalize out of it.")


def _example_views(setup: Setup) -> torch.Tensor:
    shape = setup.models[0].shape
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return views_of([noise], [0], setup.settings.augment, 32, setup.settings.seed, shape)
