"""What the three kinds of edit share: each is made on a copy, probed, and set beside its controls."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch

from byheart import progress
from byheart.data.images.dataset import Images, open_images
from byheart.errors import InputError
from byheart.models.devices import evaluating
from byheart.models.hooks import HookPoint
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, begin, locked
from byheart.runs.run import Run
from byheart.runs.shards import Shards
from byheart.runs.tables import finish, read_pieces
from byheart.stats import paired_interval
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.encoders.layers import weighted_layers
from byheart.vision.encoders.store import save_encoder, unfolded_layers
from byheart.vision.inputs import Setup, prepare
from byheart.vision.localize import localize_here
from byheart.vision.pair import ENCODERS, Pair
from byheart.vision.probe import Probe, accuracy
from byheart.vision.scored_encoder import Subject
from byheart.vision.settings import EditSettings, LayerEditSettings, ScoreSettings
from byheart.vision.tables import table_of

SCORES = "scores"  # the folder of the `localize` run that guides the edits
UNEDITED = "unedited"


@dataclass(frozen=True)
class Edit:
    strategy: str
    amount: float  # a share of the units, or a number of layers
    layers: list[str]
    changed: int  # units or parameters
    apply: Callable[[Encoder], None]
    draw: int = 0
    is_control: bool = False  # whose encoder nobody wants, so it is not saved

    @property
    def folder(self) -> str | None:
        return None if self.is_control else f"{ENCODERS}/{self.strategy}-{self.amount:g}"


@dataclass
class _EditJob:
    subject: Subject
    edits: list[Edit]
    probes: dict[str, Probe]
    out: Path

    name: ClassVar[str] = "edits"

    @property
    def shards(self) -> Shards:
        return Shards(len(self.edits), 1)

    def __call__(self, shard: int, advance: progress.Advance) -> pa.Table:
        edit, encoder = self.edits[shard], self.subject.encoder.copy()
        with evaluating(encoder, self.subject.device):
            edit.apply(encoder)
            right = {
                name: [each.right(lambda views: self.subject.embed(views, encoder))]
                for name, each in self.probes.items()
            }
        if edit.folder:
            save_encoder(encoder, self.out / edit.folder)
        advance(1)
        return pa.table(right)


def open_probe(given: Any, setup: Setup, settings: EditSettings, out: Path) -> Probe:
    with progress.step("Reading the probe's images"):
        return Probe(open_images(given, exclude=out), setup.subjects[0].shape, settings.probe_sample, settings.seed)


def probe_images(probe: Any, encoder: Any, images: Any, labels: Any, out: Path) -> Images:
    """Those given as `probe`, else a pair's extra images, else the scored ones."""
    if probe is not None:
        return open_images(probe, exclude=out)
    if images is None and (pair := Pair.at(encoder)):
        return pair.images("extra")
    return open_images(images, labels, exclude=out)


def prepare_layers(
    encoder: Any, images: Any, reference: Any, labels: Any, settings: LayerEditSettings, out: Path
) -> tuple[Setup, list[HookPoint]]:
    """For the edits that LayerMem guides: what to score, and the taps whose modules can be edited."""
    if reference is None and not Pair.at(encoder):
        raise InputError("Layers are chosen by LayerMem, which needs two encoders. Give a pair, or --reference.")
    scoring = settings.only(ScoreSettings)
    setup = prepare(encoder, images, reference, None, labels, scoring, out)
    subject = setup.subjects[0]
    if not settings.layers and len(_editable(subject)) < 2:  # the default taps are bare activations
        names = [point.name for point in weighted_layers(subject.encoder.net, subject.all_hook_points)]
        setup = prepare(
            encoder, images, reference, None, labels, ScoreSettings(**vars(scoring) | {"layers": names}), out
        )
    hook_points = _editable(setup.subjects[0])
    if (ranked := len([point for point in hook_points if point != setup.subjects[0].hook_points[0]])) < max(
        settings.counts
    ):
        raise InputError(
            f"--counts asks for {max(settings.counts)} layers, and only {ranked} have both weights and a delta. "
            "Lower it, or name more layers with --layers."
        )
    return setup, hook_points


def _editable(subject: Subject) -> list[HookPoint]:
    net, hook_points = subject.encoder.net, subject.hook_points
    found = [
        point
        for point in hook_points
        if not point.is_input and not point.call and list(net.get_submodule(point.module).parameters())
    ]
    return [point for point in found if not any(other.module.startswith(f"{point.module}.") for other in found)]


def ranked(hook_points: list[HookPoint], scores: Run, column: str, needed: int) -> list[HookPoint]:
    """The taps that have a value in a column of the layers table, highest first."""
    values = {row["layer"]: row[column] for row in scores.table("layers").to_pylist()}
    scored = [point for point in hook_points if values[point.name] is not None]
    if len(scored) < needed:
        raise InputError(
            f"--counts asks for {needed} layers, and only {len(scored)} have a score: in the others, both encoders "
            "give one answer for all views. Check that they are trained, or lower --counts."
        )
    return sorted(scored, key=lambda point: -values[point.name])


def layer_edit(
    strategy: str,
    hook_points: list[HookPoint],
    encoder: Encoder,
    change: Callable[[Encoder, list[str]], None],
    **more: Any,
) -> Edit:
    modules = [name for name, _ in encoder.net.named_modules() if name in {point.module for point in hook_points}]
    parameters = sum(each.numel() for name in modules for each in encoder.net.get_submodule(name).parameters())
    return Edit(strategy, len(hook_points), modules, parameters, lambda copy: change(copy, modules), **more)


def run_edits(
    command: str,
    setup: Setup,
    probes: dict[str, Probe],
    plan: Callable[[Run], list[Edit]],
    settings: EditSettings,
    out: Path,
    others: dict[str, Encoder] | None = None,
) -> Run:
    """`plan` lists the edits, given the scores. Its first strategy is the one that the others are controls for."""
    fingerprints = setup.fingerprints | {name: each.fingerprint() for name, each in (others or {}).items()}
    fingerprints |= {
        name: probes[name].images.fingerprint() if name in probes else None for name in ("probe", "donor_probe")
    }
    names = setup.names() | {name: each.name for name, each in (others or {}).items()}
    with locked(out), torch.random.fork_rng([]):
        begin(out, Work(command, settings.result_affecting(), fingerprints, names))
        edits = [Edit(UNEDITED, 0, [], 0, lambda _: None, is_control=True), *plan(localize_here(setup, out / SCORES))]
        parts = Executor().run(_EditJob(setup.subjects[0], edits, probes, out), out, "Editing and probing")
        results = [next(read_pieces(part)) for part in parts]
        rows, comparisons = [], []
        for data in probes:
            right = np.array([each[data][0].as_py() for each in results])
            rows += [_row(edit, data, each, right[0]) for edit, each in zip(edits, right, strict=True)]
            comparisons += _comparisons(edits, data, right)
        summary = {"encoder": names["encoder"], "strategy": edits[1].strategy, "comparisons": comparisons}
        unfolded = {edit.folder: unfolded_layers(out / edit.folder) for edit in edits if edit.folder}
        finish(
            out,
            summary | {"probes": {name: each.describe() for name, each in probes.items()}, "unfolded": unfolded},
            {"edits": table_of(rows)},
        )
    return Run.open(out)


def _row(edit: Edit, data: str, right: Any, before: Any) -> dict[str, Any]:
    row = {"data": data, "strategy": edit.strategy, "amount": float(edit.amount), "draw": edit.draw}
    change = dict(zip(["change", "change_low", "change_high"], paired_interval(right, before), strict=True))
    return row | accuracy(right) | change | {"layers": edit.layers, "changed": edit.changed, "encoder": edit.folder}


def _comparisons(edits: list[Edit], data: str, right: Any) -> list[dict[str, Any]]:
    """The main strategy's accuracy minus each other's, paired by test image and averaged over draws."""
    groups: dict[tuple[float, str], list[int]] = {}
    for number, edit in enumerate(edits[1:], 1):
        groups.setdefault((edit.amount, edit.strategy), []).append(number)
    comparisons = []
    for (amount, strategy), numbers in groups.items():
        if strategy != edits[1].strategy and (main := groups.get((amount, edits[1].strategy))):
            difference, low, high = paired_interval(right[main].mean(0), right[numbers].mean(0))
            about = {"data": data, "amount": amount, "against": strategy}
            comparisons.append(about | {"difference": difference, "low": low, "high": high})
    return comparisons
