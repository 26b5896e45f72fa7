"""Auditing a set of checkpoints on the same windows. The corpus is tokenized and counted for the first only."""

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from byheart.data.corpus import inputs_of
from byheart.errors import InputError
from byheart.lm.audit import run_audit
from byheart.lm.settings import AuditSettings
from byheart.runs.run import Run, read_manifest

COMPARISON = "comparison"

_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    model: str
    revision: str | None

    @property
    def label(self) -> str:
        return re.sub(r"[^\w.-]+", "-", self.revision or os.path.basename(os.path.abspath(self.model)))


def audit_checkpoints(
    model: Any,
    checkpoints: Sequence[str | os.PathLike[str]],
    corpus: Any,
    out: Path,
    tokenizer: Any,
    settings: AuditSettings,
    **controls: Any,
) -> Iterator[Run]:
    if not isinstance(model, str | os.PathLike) or settings.revision:
        raise InputError("--checkpoints needs the model as a folder or a hub name, and takes the place of --revision.")
    found = [each for name in checkpoints for each in _expand(os.path.expanduser(model), os.path.expanduser(name))]
    labels = [each.label for each in found]
    if len({*labels, COMPARISON}) != len(found) + 1 or len(found) < 2:
        raise InputError(f"The checkpoints are {', '.join(labels)}. Give two or more, each with a name of its own.")
    if read_manifest(out):
        raise InputError(f"{out} holds a run. Choose another --out, which will get a folder for each checkpoint.")
    if tokenizer is None and all(map(_is_bare, found)):  # Trainer often saves the tokenizer only at the top
        tokenizer = model if not _is_bare(Checkpoint(os.fspath(model), None)) else None
    inputs, first = inputs_of(corpus, settings.reading, exclude=out), None
    if controls["heldout"] is not None:
        controls["heldout"] = inputs_of(controls["heldout"], settings.reading, exclude=out)
    for number, each in enumerate(found, 1):
        _log.info("Checkpoint %d of %d: %s.", number, len(found), each.label)
        run = run_audit(
            each.model,
            inputs,
            out / each.label,
            tokenizer,
            dataclasses.replace(settings, revision=each.revision),
            like=first,
            **controls,
        )
        first = first or run
        yield from [run] if run else []


def _expand(model: str, name: str) -> list[Checkpoint]:
    """Folders, beside or inside the model's, in natural order; or else a revision of a hub model."""
    for pattern in (os.path.join(glob.escape(model), name), name):
        if folders := [each for each in glob.glob(pattern) if os.path.isdir(each)]:
            folders.sort(
                key=lambda text: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]
            )
            return [Checkpoint(folder, None) for folder in folders]
    if os.path.isdir(model):
        raise InputError(f"There is no checkpoint folder {name}, here or in {model}. Check the name.")
    return [Checkpoint(model, name)]


def _is_bare(checkpoint: Checkpoint) -> bool:
    return os.path.isdir(checkpoint.model) and not any(Path(checkpoint.model).glob("tokenizer*"))
