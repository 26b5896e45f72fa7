"""The ResMem commands that make a run. docs/resmem.md lists their settings, which are the command line's flags."""

import os
from pathlib import Path
from typing import Any

from byheart.report.page import write_report
from byheart.resmem.commands.evaluation import run_evaluation
from byheart.resmem.commands.study import run_study
from byheart.resmem.settings import ModelSettings, StudySettings
from byheart.runs.run import Run


def resmem_eval(
    store: str | os.PathLike[str],
    data: Any,
    *,
    out: str | os.PathLike[str],
    validation: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Run:
    """Compare a saved memory with its base model, plain kNN and kNN-LM mixing, on held-out `data`.

    `data` is files or (keys, logits, labels) for a classifier's store, and a corpus for a language model's.
    `validation` is more of the same to tune on first; the store itself is never changed.
    """
    folder, chosen = Path(out).expanduser(), ModelSettings(**settings)
    run = run_evaluation(Path(store).expanduser(), data, folder, validation, model, tokenizer, chosen)
    write_report(run)
    return run


def resmem_study(
    images: Any,
    *,
    out: str | os.PathLike[str],
    labels: Any = None,
    test: Any = None,
    test_labels: Any = None,
    model: Any = None,
    corpus: Any = None,
    **settings: Any,
) -> Run:
    """Measure ResMem's gain and cost on labelled `images`, on a language `model` with a `corpus`, and in theory."""
    folder, chosen = Path(out).expanduser(), StudySettings(**settings)
    run = run_study(images, labels, test, test_labels, model, corpus, folder, chosen)
    write_report(run)
    return run
