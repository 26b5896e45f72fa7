"""The commands for vision encoders."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import byheart
from byheart.cli.dispatch import FLAGS, Cluster, Shard, keywords, run_and_print
from byheart.vision.settings import (
    FinetuneSettings,
    PairSettings,
    PruneSettings,
    ScoreSettings,
    StudySettings,
    SwapSettings,
)

app = App(name="vision", help="Find where vision encoders memorize, and edit them there.")

_IMAGES = "Folders (class subfolders give labels), files or globs; or a .npy, .npz or IDX file."

_Encoder = Annotated[str, Parameter(help="A timm or Hugging Face name, a saved encoder's folder, or a pair's.")]
_Images = Annotated[str, Parameter(required=True, help=_IMAGES)]
_Seen = Annotated[str, Parameter(help=f"Images that the encoder trained on; a pair brings its own. {_IMAGES}")]
_Out = Annotated[Path, Parameter(help="A new folder for the results. Repeat the command to resume.")]
_Labels = Annotated[str | None, Parameter(help="A .npy or IDX file with a label for each image.")]
_Reference = Annotated[str | None, Parameter(help="A similar encoder that never saw the images, for LayerMem.")]
_Probe = Annotated[
    str | None, Parameter(help="Labelled images for the linear probe. By default a pair's extra ones, else IMAGES.")
]


def _call(function: Any, *inputs: Any, settings: Any, **named: Any) -> None:
    given = [each or None for each in inputs]
    run_and_print(lambda: function(*given, **keywords(settings, **named)))


@app.command
def localize(
    encoder: _Encoder,
    /,
    *images: _Seen,
    out: _Out,
    reference: _Reference = None,
    heldout: Annotated[str | None, Parameter(help="Images that no encoder saw: the control.")] = None,
    labels: _Labels = None,
    heldout_labels: _Labels = None,
    redact: Annotated[bool, Parameter(help="Write no evidence.html, the page that shows training images.")] = False,
    cluster: Cluster = None,
    shard: Shard = None,
    settings: Annotated[ScoreSettings | None, FLAGS] = None,
) -> None:
    """Score which layers and units memorize which images."""
    named = {"reference": reference, "heldout": heldout, "labels": labels, "heldout_labels": heldout_labels}
    execution = {"cluster": cluster, "shard": shard}
    _call(byheart.localize, encoder, images, out=out, redact=redact, settings=settings, **named, **execution)


@app.command
def train_pair(
    *images: _Images, out: _Out, labels: _Labels = None, settings: Annotated[PairSettings | None, FLAGS] = None
) -> None:
    """Train two encoders that differ only in which images they see."""
    _call(byheart.train_pair, images, out=out, labels=labels, settings=settings)


@app.command
def prune(
    encoder: _Encoder,
    /,
    *images: _Seen,
    out: _Out,
    labels: _Labels = None,
    probe: _Probe = None,
    settings: Annotated[PruneSettings | None, FLAGS] = None,
) -> None:
    """Zero the units with the highest UnitMem, against the lowest and random ones."""
    _call(byheart.prune, encoder, images, out=out, labels=labels, probe=probe, settings=settings)


@app.command
def finetune(
    encoder: _Encoder,
    /,
    *images: _Seen,
    out: _Out,
    reference: _Reference = None,
    labels: _Labels = None,
    probe: _Probe = None,
    settings: Annotated[FinetuneSettings | None, FLAGS] = None,
) -> None:
    """Fine-tune the layers where LayerMem rises most, against the last layers."""
    _call(
        byheart.finetune, encoder, images, out=out, reference=reference, labels=labels, probe=probe, settings=settings
    )


@app.command
def swap_layers(
    encoder: _Encoder,
    /,
    *images: _Seen,
    out: _Out,
    donor: Annotated[str, Parameter(help="An encoder of the same architecture, trained on other data.")],
    reference: _Reference = None,
    labels: _Labels = None,
    probe: _Probe = None,
    donor_probe: Annotated[str | None, Parameter(help="Labelled images of the donor's kind, probed as well.")] = None,
    settings: Annotated[SwapSettings | None, FLAGS] = None,
) -> None:
    """Replace layers by a donor's, chosen by LayerMem or at random."""
    named = {"donor": donor, "reference": reference, "labels": labels, "probe": probe, "donor_probe": donor_probe}
    _call(byheart.swap_layers, encoder, images, out=out, settings=settings, **named)


@app.command
def study(
    *images: _Images, out: _Out, labels: _Labels = None, settings: Annotated[StudySettings | None, FLAGS] = None
) -> None:
    """Repeat a pair over seeds and one varied setting, and measure how stable its scores are."""
    _call(byheart.study, images, out=out, labels=labels, settings=settings)
