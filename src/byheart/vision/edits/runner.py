"""What the three kinds of edit share: each is made on a copy, probed, and compared with its controls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from byheart import progress
from byheart.data.images.dataset import open_images
from byheart.errors import InputError
from byheart.models.devices import evaluating
from byheart.models.hooks import HookPoint
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, begin, locked
from byheart.runs.run import Run
from byheart.runs.shards import Shards
from byheart.runs.summaries.vision import EditSummary, Row
from byheart.runs.tables import finish, read_whole
from byheart.stats import paired_interval
from byheart.vision.encoders.encoder import Encoder, copied
from byheart.vision.encoders.layers import weighted_layers
from byheart.vision.encoders.store import save_encoder, unfolded_layers
from byheart.vision.inputs import Given, Setup, prepare
from byheart.vision.localize import localize_locally
from byheart.vision.pair import ENCODERS, Pair
from byheart.vision.probe import Probe, accuracy
from byheart.vision.scored_encoder import ScoredEncoder
from byheart.vision.settings import EditSettings, LayerEditSettings, ScoreSettings
from byheart.vision.tables import table_of

_SCORES = "scores"  # the folder of the `localize` run that guides the edits

ModuleEdit = Callable[[Encoder, list[str]], None]  # changes the named modules of an encoder
Plan = Callable[[Run, Probe], Iterator["Edit"]]  # lists the edits, given the scores and the probe


@dataclass(frozen=True)
class Edit:
    strategy: str
    amount: float  # a share of the units, or a number of layers
    layers: list[str]
    changed: int  # units or parameters
    apply: Callable[[Encoder], None]
    draw: int = 0
    is_control: bool = False  # then its encoder is not saved

    @property
    def folder(self) -> str | None:
        return None if self.is_control else f"{ENCODERS}/{self.strategy}-{self.amount:g}"


@dataclass
class _EditJob:
    model: ScoredEncoder
    edits: list[Edit]
    probes: dict[str, Probe]
    out: Path

    name: ClassVar[str] = "edits"

    @property
    def shards(self) -> Shards:
        return Shards(len(self.edits), 1)

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table:
        edit, encoder = self.edits[shard], copied(self.model.encoder)
        with evaluating(encoder, self.model.device):
            edit.apply(encoder)
            embed = partial(self.model.embed, encoder=encoder)
            correct = {name: [probe.correct(embed)] for name, probe in self.probes.items()}
        if edit.folder:
            save_encoder(encoder, self.out / edit.folder)
        advance(1)
        return pa.table(correct)


def prepare_layers(given: Given, settings: LayerEditSettings) -> tuple[Setup, list[HookPoint]]:
    """For the edits that LayerMem guides: what to score, and the hook points whose modules can be edited."""
    if given.reference is None and not Pair.at(given.encoder):
        raise InputError("Layers are chosen by LayerMem, which needs two encoders. Give a pair, or --reference.")
    scoring = settings.only(ScoreSettings)
    setup = prepare(given, scoring)
    model = setup.models[0]
    if not settings.layers and len(_editable(model)) < 2:  # the default hook points are bare activations
        names = [point.name for point in weighted_layers(model.encoder.net, model.all_hook_points)]
        setup = prepare(given, replace(scoring, layers=tuple(names)))
    hook_points = _editable(setup.models[0])
    with_delta = len(set(hook_points) - {setup.models[0].hook_points[0]})
    if with_delta < max(settings.counts):
        raise InputError(
            f"--counts asks for {max(settings.counts)} layers, and only {with_delta} have both weights and a delta. "
            "Lower it, or name more layers with --layers."
        )
    return setup, hook_points


def _editable(model: ScoredEncoder) -> list[HookPoint]:
    """The outputs of the innermost modules that have weights."""
    outputs = [point for point in model.hook_points if not point.is_input and not point.call]
    found = [point for point in outputs if list(model.encoder.net.get_submodule(point.module).parameters())]
    return [point for point in found if not any(other.module.startswith(f"{point.module}.") for other in found)]


def ranked(hook_points: list[HookPoint], scores: Run, column: str, needed: int) -> list[HookPoint]:
    """The hook points that have a value in a column of the layers table, highest first."""
    values = {row["layer"]: row[column] for row in scores.table("layers").to_pylist()}
    scored = [point for point in hook_points if values[point.name] is not None]
    if len(scored) < needed:
        raise InputError(
            f"--counts asks for {needed} layers, and only {len(scored)} have a score: in the others, both encoders "
            "give one output for all views. Check that they are trained, or lower --counts."
        )
    return sorted(scored, key=lambda point: -values[point.name])


def layer_edit(encoder: Encoder, change: ModuleEdit, strategy: str, points: list[HookPoint], **fields: Any) -> Edit:
    modules = [name for name, _ in encoder.net.named_modules() if name in {point.module for point in points}]
    parameters = sum(each.numel() for name in modules for each in encoder.net.get_submodule(name).parameters())
    return Edit(strategy, len(points), modules, parameters, lambda copy: change(copy, modules), **fields)


def run_edits(
    command: str, given: Given, setup: Setup, plan: Plan, settings: EditSettings, donor: Encoder | None = None
) -> Run:
    """The first strategy of `plan` is the one that the others are controls for."""
    out, probes = given.out, _open_probes(given, setup.models[0], settings)
    names, fingerprints = setup.names(), setup.fingerprints | {"donor_probe": None}
    fingerprints |= {name: probe.images.fingerprint() for name, probe in probes.items()}
    if donor is not None:
        names["donor"], fingerprints["donor"] = donor.name, donor.fingerprint()
    with locked(out), torch.random.fork_rng([]):
        begin(out, Work(command, settings.result_affecting(), fingerprints, names))
        scores = localize_locally(setup, out / _SCORES)
        edits = [Edit("unedited", 0, [], 0, lambda _: None, is_control=True), *plan(scores, probes["probe"])]
        parts = Executor().run(_EditJob(setup.models[0], edits, probes, out), out, "Editing and probing")
        results = {data: np.array(column) for data, column in read_whole(parts).to_pydict().items()}
        summary = EditSummary(
            encoder=names["encoder"],
            strategy=edits[1].strategy,
            comparisons=[row for data in probes for row in _comparisons(edits, data, results[data])],
            probes={name: probe.describe() for name, probe in probes.items()},
            unfolded={edit.folder: unfolded_layers(out / edit.folder) for edit in edits if edit.folder},
        )
        rows = [row for data in probes for row in _rows(edits, data, results[data])]
        finish(out, dict(summary), {"edits": table_of(rows)})
    return Run.open(out)


def _open_probes(given: Given, model: ScoredEncoder, settings: EditSettings) -> dict[str, Probe]:
    """Without images of its own, the probe takes the given ones, or else a pair's extra images."""
    sources = {"probe": (given.probe, None), "donor_probe": (given.donor_probe, None)}
    if given.probe is None:
        pair = Pair.at(given.encoder) if given.images is None else None
        sources["probe"] = (pair.images("extra") if pair else given.images), given.labels
    with progress.step("Reading the probe's images"):
        sets = {name: open_images(*each, exclude=given.out) for name, each in sources.items() if each[0] is not None}
        return {name: Probe(each, model.shape, settings.probe_sample, settings.seed) for name, each in sets.items()}


def _rows(edits: list[Edit], data: str, correct: Any) -> Iterator[Row]:
    """`correct` is (edits, test images), and its first row is that of the unedited encoder."""
    for edit, own in zip(edits, correct, strict=True):
        row = {"data": data, "strategy": edit.strategy, "amount": float(edit.amount), "draw": edit.draw}
        change = dict(zip(["change", "change_low", "change_high"], paired_interval(own, correct[0]), strict=True))
        yield row | accuracy(own) | change | {"layers": edit.layers, "changed": edit.changed, "encoder": edit.folder}


def _comparisons(edits: list[Edit], data: str, correct: Any) -> Iterator[Row]:
    """The main strategy's accuracy minus each other's, paired by test image and averaged over draws."""
    groups: dict[tuple[float, str], list[int]] = {}
    for number, edit in enumerate(edits[1:], 1):
        groups.setdefault((edit.amount, edit.strategy), []).append(number)
    for (amount, strategy), numbers in groups.items():
        if strategy != edits[1].strategy and (main := groups.get((amount, edits[1].strategy))):
            change, low, high = paired_interval(correct[main].mean(0), correct[numbers].mean(0))
            yield {"data": data, "amount": amount, "against": strategy, "difference": change, "low": low, "high": high}
