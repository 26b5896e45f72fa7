"""The commands for vision encoders. docs/vision.md lists their settings, which are the command line's flags.

An *encoder* is a torch module, a timm or Hugging Face name, a saved encoder's folder, or a pair from
`train_pair`. *Images* are files, folders or globs, a .npy, .npz or IDX file, an array, a tensor from 0 to 1,
or a dataset. `labels` gives them one class each where they bring none. Repeat a call to resume it.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from byheart.api.execution import open_executor
from byheart.data.images.dataset import open_images
from byheart.report.page import write_report
from byheart.runs.folder import check_folder
from byheart.runs.run import Run
from byheart.vision.edits.finetune import run_finetune
from byheart.vision.edits.prune import run_prune
from byheart.vision.edits.swap import run_swap
from byheart.vision.inputs import prepare
from byheart.vision.localize import run_localize
from byheart.vision.settings import (
    FinetuneSettings,
    PairSettings,
    PruneSettings,
    ScoreSettings,
    StudySettings,
    SwapSettings,
)
from byheart.vision.training.runner import run_train_pair
from byheart.vision.training.study import run_study

Folder = str | os.PathLike[str]


def localize(
    encoder: Any,
    images: Any = None,
    *,
    out: Folder,
    reference: Any = None,
    heldout: Any = None,
    labels: Any = None,
    heldout_labels: Any = None,
    layers: Sequence[str] | None = None,
    augment: str | Callable[[Any], Any] | None = None,
    views: int = ScoreSettings.views,
    seed: int = ScoreSettings.seed,
    redact: bool = False,
    cluster: Any = None,
    shard: str | None = None,
    **settings: Any,
) -> Run | Any:
    """Score which layers and units of `encoder` memorize which of `images`. The encoder is left as it was.

    `reference` is a like encoder that never saw `images`, and adds LayerMem. `heldout` are images that neither
    saw, and are the control. A pair brings all three. `augment` is a preset, or a random function of one image
    (C, H, W); by default it is the pair's training augmentation, else "simclr". `redact` leaves out
    evidence.html, the page that shows images. The result is a `Run`, or None with `shard`.
    """
    settings |= {"layers": layers, "augment": augment, "views": views, "seed": seed}

    folder, chosen = Path(out).expanduser(), ScoreSettings(**settings)
    check_folder(folder, "vision localize", {})
    with open_executor(cluster, shard, chosen.device) as executor:
        unseen = None if heldout is None else open_images(heldout, heldout_labels, exclude=folder)
        setup = prepare(encoder, images, reference, unseen, labels, chosen, folder, executor.device(chosen.device))
        run = run_localize(setup, folder, executor, redact)
    if run:
        write_report(run)
    return run


def train_pair(images: Any, *, out: Folder, labels: Any = None, **settings: Any) -> Run:
    """Split `images` four ways and train two encoders, of which only the first sees the candidates."""
    chosen = PairSettings(**settings)
    return _reported(
        "train-pair", out, lambda folder: run_train_pair(open_images(images, labels, folder), folder, chosen)
    )


def prune(
    encoder: Any, images: Any = None, *, out: Folder, labels: Any = None, probe: Any = None, **settings: Any
) -> Run:
    """Zero units by their UnitMem on `images`, and measure a linear probe on the labelled images `probe`."""
    chosen = PruneSettings(**settings)
    return _reported("prune", out, lambda folder: run_prune(encoder, images, labels, probe, folder, chosen))


def finetune(
    encoder: Any,
    images: Any = None,
    *,
    out: Folder,
    reference: Any = None,
    labels: Any = None,
    probe: Any = None,
    **settings: Any,
) -> Run:
    """Fine-tune the layers with the highest LayerMem delta, and the last ones, on the labelled images `probe`."""
    chosen = FinetuneSettings(**settings)
    return _reported(
        "finetune", out, lambda folder: run_finetune(encoder, images, reference, labels, probe, folder, chosen)
    )


def swap_layers(
    encoder: Any,
    images: Any = None,
    *,
    out: Folder,
    donor: Any,
    reference: Any = None,
    labels: Any = None,
    probe: Any = None,
    donor_probe: Any = None,
    **settings: Any,
) -> Run:
    """Replace layers by those of `donor`, and measure linear probes on `probe` and on the donor's kind of data."""
    given, chosen = (encoder, images, reference, labels, probe, donor, donor_probe), SwapSettings(**settings)
    return _reported("swap-layers", out, lambda folder: run_swap(*given, folder, chosen))


def study(images: Any, *, out: Folder, labels: Any = None, **settings: Any) -> Run:
    """Train and score a pair for several seeds and values of one setting, and measure how far the scores repeat."""
    chosen = StudySettings(**settings)
    return _reported("study", out, lambda folder: run_study(open_images(images, labels, folder), folder, chosen))


def _reported(command: str, out: Folder, work: Callable[[Path], Run]) -> Run:
    folder = Path(out).expanduser()
    check_folder(folder, f"vision {command}", {})
    run = work(folder)
    write_report(run)
    return run
