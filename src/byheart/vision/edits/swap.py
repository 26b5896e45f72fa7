"""`swap-layers`: put a donor's layers into an encoder, chosen by LayerMem and its delta, or at random."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from byheart.errors import InputError
from byheart.models.hooks import HookPoint
from byheart.runs.run import Run
from byheart.vision.edits.runner import Edit, layer_edit, open_probe, prepare_layers, probe_images, ranked, run_edits
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.encoders.store import open_encoder
from byheart.vision.inputs import Setup
from byheart.vision.pair import Pair
from byheart.vision.settings import SwapSettings


def run_swap(
    encoder: Any,
    images: Any,
    reference: Any,
    labels: Any,
    probe: Any,
    donor: Any,
    donor_probe: Any,
    out: Path,
    settings: SwapSettings,
) -> Run:
    setup, hook_points = prepare_layers(encoder, images, reference, labels, settings, out)
    donor_pair = Pair.at(donor)
    giver = open_encoder(donor_pair.encoder if donor_pair else donor)
    _check_fits(setup.subjects[0].encoder, giver, hook_points)
    probe = probe_images(probe, encoder, images, labels, out)
    given = {"probe": probe, "donor_probe": donor_probe}
    probes = {name: open_probe(each, setup, settings, out) for name, each in given.items() if each is not None}

    def plan(scores: Run) -> list[Edit]:
        return list(_plan(scores, setup, hook_points, giver, settings))

    return run_edits("vision swap-layers", setup, probes, plan, settings, out, {"donor": giver})


def _check_fits(encoder: Encoder, donor: Encoder, hook_points: list[HookPoint]) -> None:
    prefixes = tuple(f"{point.module}." for point in hook_points)
    mine, theirs = (
        {name: tuple(value.shape) for name, value in each.net.state_dict().items() if name.startswith(prefixes)}
        for each in (encoder, donor)
    )
    if differing := [name for name in mine | theirs if mine.get(name) != theirs.get(name)]:
        name = differing[0]
        raise InputError(
            f"The layers of the encoder and the donor differ: {name} is {mine.get(name, 'missing')} in one and "
            f"{theirs.get(name, 'missing')} in the other. Give a donor of the same architecture."
        )


def _swap(donor: Encoder, encoder: Encoder, modules: list[str]) -> None:
    for name in modules:  # whole, with biases and running statistics
        encoder.net.get_submodule(name).load_state_dict(donor.net.get_submodule(name).state_dict())


def _plan(
    scores: Run, setup: Setup, hook_points: list[HookPoint], donor: Encoder, settings: SwapSettings
) -> Iterator[Edit]:
    encoder, reference = (each.encoder for each in setup.subjects)
    by_delta = ranked(hook_points, scores, "delta", max(settings.counts))
    by_layermem = ranked(by_delta, scores, "layermem", 0)  # as in the paper, the first layer is never a pick
    swap = partial(_swap, donor)
    for count in settings.counts:
        yield layer_edit("highest-delta", by_delta[:count], encoder, swap)
        yield layer_edit("lowest-delta", by_delta[-count:], encoder, swap)
        yield layer_edit("highest-layermem", by_layermem[:count], encoder, swap)
        yield layer_edit("lowest-layermem", by_layermem[-count:], encoder, swap)
        for draw in range(settings.draws):
            chosen = np.random.default_rng([settings.seed, draw]).permutation(len(by_delta))[:count]
            yield layer_edit("random", [by_delta[each] for each in chosen], encoder, swap, draw=draw, is_control=True)
        # Channels come in any order, so even a donor that learned from much the same images can do damage.
        yield layer_edit("from-reference", by_delta[:count], encoder, partial(_swap, reference), is_control=True)
