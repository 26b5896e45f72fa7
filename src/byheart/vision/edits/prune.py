"""`prune`: zero the units with the highest UnitMem, against the lowest, the least active and random ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from byheart.errors import InputError
from byheart.models.devices import evaluating
from byheart.models.hooks import HookPoint, Mask
from byheart.runs.run import Run
from byheart.vision.edits.runner import Edit, open_probe, probe_images, run_edits
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.inputs import prepare
from byheart.vision.pair import TRAINED_ON, Pair
from byheart.vision.probe import Probe
from byheart.vision.scored_encoder import Subject
from byheart.vision.settings import PruneSettings, ScoreSettings

_STRENGTH_IMAGES = 256


def run_prune(encoder: Any, images: Any, labels: Any, probe: Any, out: Path, settings: PruneSettings) -> Run:
    scored, source = images, encoder
    if pair := Pair.at(encoder):
        source, scored = pair.encoder, pair.images(*TRAINED_ON["encoder"]) if images is None else images
    setup = prepare(source, scored, None, None, labels, settings.only(ScoreSettings), out)
    subject = setup.subjects[0]
    if not settings.layers:  # the paper's units: convolutional channels, and the neurons of a ViT's MLPs
        subject.hook_points = [point for point in subject.hook_points if point.kind in ("layer", "mlp")]
    if inputs := [point.name for point in subject.hook_points if point.is_input]:
        raise InputError(f"{inputs[0]} is the input of a module, which has no units to prune. Name its source.")
    layers = np.repeat(np.arange(len(subject.hook_points)), [point.units for point in subject.hook_points])
    if not choose(np.zeros(len(layers)), layers, settings.fractions[0], settings.scope).any():
        raise InputError(f"A share of {settings.fractions[0]} is less than one unit. Raise --fractions.")
    probe = probe_images(probe, encoder, images, labels, out)
    task = open_probe(probe, setup, settings, out)

    def plan(scores: Run) -> list[Edit]:
        return list(_plan(scores, _strengths(subject, task), subject.hook_points, layers, settings))

    return run_edits("vision prune", setup, {"probe": task}, plan, settings, out)


def _strengths(subject: Subject, task: Probe) -> NDArray[Any]:
    """Each unit's summed absolute activation. UnitMem's rectified mean would call a large negative unit weak."""
    rows = task.train[:: -(-len(task.train) // _STRENGTH_IMAGES)]
    with evaluating(subject.encoder, subject.device):
        batches = (task.views(rows[at : at + subject.batch_views]) for at in range(0, len(rows), subject.batch_views))
        sums = [torch.cat(subject.read(views, lambda point: point.abs().mean(1).sum(0))[1]) for views in batches]
    return torch.stack(sums).sum(0).cpu().numpy()


def choose(scores: NDArray[Any], layers: NDArray[Any], fraction: float, scope: str) -> NDArray[np.bool_]:
    """The `fraction` of the units with the highest scores, in each layer or overall."""
    groups = layers if scope == "layer" else np.zeros_like(layers)
    return _highest(scores, groups, np.round(fraction * np.bincount(groups)).astype(int))


def _highest(scores: NDArray[Any], groups: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.bool_]:
    chosen = np.zeros(len(scores), bool)
    for group, count in enumerate(counts):
        members = np.flatnonzero(groups == group)
        chosen[members[np.argsort(-scores[members], kind="stable")[:count]]] = True
    return chosen


def _plan(
    scores: Run, strengths: NDArray[Any], hook_points: list[HookPoint], layers: NDArray[Any], settings: PruneSettings
) -> Iterator[Edit]:
    unitmem = scores.table("units")["unitmem"].to_numpy()
    for fraction in settings.fractions:
        highest = choose(unitmem, layers, fraction, settings.scope)
        counts = np.bincount(layers[highest], minlength=len(hook_points))  # the controls take as many in each layer
        yield _edit("highest", fraction, highest, hook_points, layers)
        yield _edit("lowest", fraction, choose(-unitmem, layers, fraction, settings.scope), hook_points, layers)
        # Weak units crowd both ends of the ranking, so their removal alone must be told apart.
        weakest = _edit("least-active", fraction, _highest(-strengths, layers, counts), hook_points, layers)
        yield replace(weakest, is_control=True)
        for draw in range(settings.draws):
            chosen = _highest(np.random.default_rng([settings.seed, draw]).random(len(layers)), layers, counts)
            yield replace(_edit("random", fraction, chosen, hook_points, layers), draw=draw, is_control=True)


def _edit(
    strategy: str, fraction: float, chosen: NDArray[np.bool_], hook_points: list[HookPoint], layers: NDArray[Any]
) -> Edit:
    units = {point: np.flatnonzero(chosen[layers == number]).tolist() for number, point in enumerate(hook_points)}
    units = {point: each for point, each in units.items() if each}

    def apply(encoder: Encoder) -> None:
        for point, each in units.items():
            encoder.add_mask(Mask(point.module, point.call, point.unit_axis, each))

    return Edit(strategy, fraction, [point.name for point in units], int(chosen.sum()), apply)
