"""`train-pair`: two encoders that differ only in which images they see."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from byheart import progress
from byheart.data.images.dataset import Images
from byheart.models.devices import choose_device, evaluating
from byheart.models.threads import run_threads, threads_up_to
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import PARTS, Run
from byheart.runs.tables import finish
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.encoders.store import save_encoder
from byheart.vision.pair import COMMAND, ENCODERS, TRAINED_ON, Pair, set_sizes, write_split
from byheart.vision.probe import Probe, UnlabelledError, accuracy
from byheart.vision.settings import EditSettings, PairSettings
from byheart.vision.training.trainer import Trainer, untrained

_OTHER_START = 1 << 40  # added to the seed of the reference's weights, clear of the seeds that people use


def run_train_pair(images: Images, out: Path, settings: PairSettings) -> Run:
    check_folder(out, COMMAND, settings.result_affecting())
    device = choose_device(settings.device)
    set_sizes(len(images), settings)
    shape = images.usual_shape()[0], settings.size, settings.size
    start, _ = untrained(settings, shape[0], settings.seed)
    with progress.step("Reading the images"):
        work = Work(COMMAND, settings.result_affecting(), {"images": images.fingerprint()}, {"images": images.name})
    with locked(out):
        begin(out, work)
        split, left_out = write_split(images, shape, settings, out)
        pair, trainers = Pair(out, split), {}
        for name, sets in TRAINED_ON.items():
            seed = settings.seed + _OTHER_START * (name == "reference" and settings.separate_starts)
            checkpoint = out / PARTS / "training" / f"{name}.safetensors"
            trainers[name] = Trainer(pair.pixels, pair.rows(*sets), settings, seed, device, checkpoint)
        _train(list(trainers.values()), device)
        encoders = {name: trainer.encoder for name, trainer in trainers.items()}
        for name, encoder in encoders.items():
            save_encoder(encoder, out / ENCODERS / name)
        summary = {"images": images.name, "total": len(images), "sets": dict(pair.counts), "left_out": left_out}
        summary["probe"] = _probe(pair, encoders | {"untrained": start.to(device)}, device, settings)
        by_epoch = {name: np.reshape(each.losses, (settings.epochs, -1)).mean(1) for name, each in trainers.items()}
        finish(out, summary, {"split": split, "losses": pa.table({"epoch": range(1, settings.epochs + 1), **by_epoch})})
    return Run.open(out)


def _train(trainers: list[Trainer], device: torch.device) -> None:
    total, done = sum(each.steps for each in trainers), sum(len(each.losses) for each in trainers)
    lanes = [each.run() for each in trainers]
    side_by_side = device.type == "cpu" and threads_up_to(len(lanes)) == len(lanes)
    with progress.step("Training steps", total, done) as advance:
        for together in [lanes] if side_by_side else [[lane] for lane in lanes]:
            run_threads(together, advance)


def _probe(pair: Pair, encoders: dict[str, Encoder], device: torch.device, settings: PairSettings) -> Any:
    """Probe accuracy on the extra images, or None if they have no labels."""
    try:
        probe = Probe(pair.images("extra"), pair.pixels.shape[1:], EditSettings.probe_sample, settings.split_seed)
    except UnlabelledError:
        return None
    result = probe.describe()
    for name, encoder in encoders.items():
        with evaluating(encoder, device):
            result[name] = accuracy(probe.right(lambda views, encoder=encoder: encoder(views.to(device))))  # type: ignore[misc]
    return result
