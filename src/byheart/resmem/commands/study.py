"""`byheart resmem study`: the gain over seeds, training length, model size and data size; text; and the theory."""

import hashlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import TensorDataset

from byheart import progress
from byheart.data.images.dataset import Images, open_images
from byheart.errors import InputError
from byheart.resmem.commands import theory
from byheart.resmem.commands.trials import HELD_SHARE, ClassifierJob, LanguageJob
from byheart.resmem.rows import hash_rows
from byheart.resmem.settings import StudySettings
from byheart.runs.executors import Executor
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import Run
from byheart.runs.shards import Job
from byheart.runs.summaries.resmem import Row, StudySummary
from byheart.runs.tables import finish, read_whole
from byheart.stats import mean_interval

COMMAND = "resmem study"

_TITLES = {"trials": "Training and testing", "language": "Language model"}
_AVERAGED = ["accuracy", "gain", "log_loss", "perplexity", "training_accuracy", "seconds", "bytes", "tested"]


def run_study(
    images: Any, labels: Any, test: Any, test_labels: Any, model: Any, corpus: Any, out: Path, settings: StudySettings
) -> Run:
    check_folder(out, COMMAND, settings.result_affecting())
    if (model is None) != (corpus is None):
        raise InputError("--model and --corpus go together. Give both or neither.")
    given = open_images(images, labels, out)
    tested = None if test is None else open_images(test, test_labels, out)
    names: dict[str, Any] = {"images": given.name, "test": tested.name if tested else None, "model": None}
    with progress.step("Reading the images"):
        classes: dict[str, int] = {}
        data = _labelled(given, classes, None)
        test_data = _labelled(tested, classes, data.tensors[0].shape[1]) if tested else None
    if len(data) < 10 * HELD_SHARE or len(classes) < 2:
        raise InputError(f"A study needs at least {10 * HELD_SHARE} images, of two classes or more. Give more.")
    classifiers = ClassifierJob(data, test_data, settings)
    jobs: dict[str, Job] = {"trials": classifiers}
    test_fingerprint = tested.fingerprint() if tested else None
    fingerprints = {"images": given.fingerprint(), "test_images": test_fingerprint, "corpus": None}
    if model is not None:
        from byheart.resmem.language import ResMemLM

        memory = ResMemLM(model, **settings.loading)
        jobs["language"] = texts = LanguageJob(memory, memory._documents(corpus, settings.reading), settings)
        fingerprints |= memory._fingerprints() | {"corpus": hashlib.sha256(hash_rows(texts.documents).data).hexdigest()}
        names["model"] = memory._model.name
    with locked(out):
        begin(out, Work(COMMAND, settings.result_affecting(), fingerprints, names))
        tables = {name: read_whole(Executor().run(job, out, _TITLES[name])) for name, job in jobs.items()}
        with progress.step("Simulating the theory"):
            cases = itertools.product(theory.DIMENSIONS, theory.SIZES, range(settings.seeds))
            rows = [{"dimensions": d, "rows": n, "seed": seed} | theory.risks(d, n, seed) for d, n, seed in cases]
        tables["theory"] = pa.Table.from_pylist(rows)
        summary = StudySummary(
            usual={name: getattr(classifiers.usual, name) for name in ("width", "epochs", "rows")},
            trials=_over_seeds(tables["trials"], ["width", "epochs", "rows", "method"], _AVERAGED),
            language=None if model is None else _over_seeds(tables["language"], ["method"], [*_AVERAGED, "rows"]),
            theory=_over_seeds(tables["theory"], ["dimensions", "rows"], ["base", "resmem", "knn", "expected"]),
            norm=theory.NORM,
        )
        finish(out, dict(summary), tables)
    return Run.open(out)


def _labelled(images: Images, classes: dict[str, int], width: int | None) -> TensorDataset:
    """Flat pixels from 0 to 1. `classes` gains the labels that are new."""
    inputs, labels = [], []
    for picture in images.pictures(None):
        if picture.pixels is None or picture.label is None:
            cause = picture.error or "it has no label"
            raise InputError(f"{picture.name}: {cause}. Give readable images, and --labels.")
        width = width or picture.pixels.size
        if picture.pixels.size != width:
            raise InputError(f"{picture.name} differs in size from the first image. Resize them all alike.")
        inputs.append(picture.pixels.ravel())
        labels.append(classes.setdefault(picture.label, len(classes)))
    return TensorDataset(torch.from_numpy(np.array(inputs)), torch.tensor(labels))


def _over_seeds(table: pa.Table, by: list[str], averaged: list[str]) -> list[Row]:
    """For each group, each column's mean, standard deviation and 95% confidence interval."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in table.to_pylist():
        groups.setdefault(tuple(row[name] for name in by), []).append(row)
    result = []
    for key, rows in groups.items():
        result.append(dict(zip(by, key, strict=True)))
        for name in averaged:
            values = np.array([row[name] for row in rows], float)
            mean, low, high = mean_interval(values)
            spread = None if low is None else float(np.nanstd(values, ddof=1))
            result[-1] |= {name: mean, f"{name}_low": low, f"{name}_high": high, f"{name}_spread": spread}
    return result
