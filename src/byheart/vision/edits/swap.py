"""`swap-layers`: put a donor's layers into an encoder, chosen by LayerMem and its delta, or at random."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from byheart.models.hooks import HookPoint
from byheart.runs.run import Run
from byheart.vision.edits.runner import Edit, layer_edit, open_probe, prepare_layers, ranked, run_edits
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.encoders.layers import check_same_layers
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
    setup, editable = prepare_layers(encoder, images, reference, labels, settings, out)
    donor_pair = Pair.at(donor)
    donor = open_encoder(donor_pair.encoder if donor_pair else donor)
    shapes = _weight_shapes(setup.models[0].encoder, editable), _weight_shapes(donor, editable)
    check_same_layers(*shapes, "donor", "Give a donor of the same architecture.")
    probes = {"probe": open_probe(probe, encoder, images, labels, setup, settings, out)}
    if donor_probe is not None:
        probes["donor_probe"] = open_probe(donor_probe, None, None, None, setup, settings, out)
    plan = partial(_plan, setup, editable, donor, settings)
    return run_edits("vision swap-layers", setup, probes, plan, settings, out, donor)


def _weight_shapes(encoder: Encoder, points: list[HookPoint]) -> dict[str, tuple[int, ...]]:
    prefixes = tuple(f"{point.module}." for point in points)
    return {name: tuple(each.shape) for name, each in encoder.net.state_dict().items() if name.startswith(prefixes)}


def _swap(donor: Encoder, encoder: Encoder, modules: list[str]) -> None:
    for name in modules:  # whole, with biases and running statistics
        encoder.net.get_submodule(name).load_state_dict(donor.net.get_submodule(name).state_dict())


def _plan(setup: Setup, points: list[HookPoint], donor: Encoder, settings: SwapSettings, scores: Run) -> Iterator[Edit]:
    encoder, reference = (each.encoder for each in setup.models)
    by_delta = ranked(points, scores, "delta", max(settings.counts))
    by_layermem = ranked(by_delta, scores, "layermem", 0)  # as in the paper, the first layer is never chosen
    swap = partial(_swap, donor)
    for count in settings.counts:
        yield layer_edit("highest-delta", by_delta[:count], encoder, swap)
        yield layer_edit("lowest-delta", by_delta[-count:], encoder, swap)
        yield layer_edit("highest-layermem", by_layermem[:count], encoder, swap)
        yield layer_edit("lowest-layermem", by_layermem[-count:], encoder, swap)
        for draw in range(settings.draws):
            chosen = np.random.default_rng([settings.seed, draw]).permutation(len(by_delta))[:count]
            yield layer_edit("random", [by_delta[each] for each in chosen], encoder, swap, draw=draw, is_control=True)
        # The order of channels is arbitrary, so even a donor trained on much the same images can do damage.
        yield layer_edit("from-reference", by_delta[:count], encoder, partial(_swap, reference), is_control=True)
