"""The commands for language models."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import byheart
from byheart.cli.dispatch import FLAGS, Cluster, GateFailedError, Shard, audits_of, keywords, run_and_print
from byheart.lm.settings import AuditSettings, ClassifierSettings, ExplainSettings, ForecastSettings
from byheart.runs.gates import gate_failures

_SEVERAL = Parameter(consume_multiple=True)


def audit(
    model: str,
    /,
    *corpus: Annotated[Path, Parameter(required=True)],
    out: Path,
    tokenizer: str | None = None,
    base: str | None = None,
    heldout: Annotated[list[Path] | None, _SEVERAL] = None,
    checkpoints: Annotated[list[str] | None, _SEVERAL] = None,
    cluster: Cluster = None,
    shard: Shard = None,
    settings: Annotated[AuditSettings | None, FLAGS] = None,
) -> None:
    """Find which of its training text a language model reproduces, and why.

    Args:
        model: A Hugging Face causal model or a PEFT adapter, by hub name or folder.
        corpus: Files, folders or globs of JSONL, JSON, Parquet, CSV, TSV, plain text or token files.
        out: A new folder for the results. Repeat the command to resume.
        tokenizer: A hub name or folder, if the tokenizer is not saved with the model.
        base: The model before fine-tuning, as a control; auto for an adapter's own.
        heldout: Similar records that were never trained on, as a control.
        checkpoints: Folders, globs or hub revisions of MODEL, to audit on the same windows and compare.
    """
    inputs = {"tokenizer": tokenizer, "base": base, "heldout": heldout, "checkpoints": checkpoints}
    options = keywords(settings, cluster=cluster, shard=shard, **inputs)
    run = run_and_print(lambda: byheart.audit(model, corpus, out=out, **options), checkpoints=bool(checkpoints))
    if run is None:
        return
    reasons: dict[str, None] = {}
    failed = []
    for each in audits_of(run) if checkpoints else [run]:
        if failures := gate_failures(each.summary):
            failed.append(str(each.path))
            reasons |= dict.fromkeys(failures)
    if failed:
        raise GateFailedError(f"--fail-above fails in {', '.join(failed)}. {' '.join(reasons)}")


def explain(
    run: Path,
    /,
    *,
    model: str | None = None,
    tokenizer: str | None = None,
    cluster: Cluster = None,
    shard: Shard = None,
    settings: Annotated[ExplainSettings | None, FLAGS] = None,
) -> None:
    """Add to an audit why its windows were memorized: features, correlations and predictors.

    Args:
        run: The folder of a finished audit. Repeat the command to resume.
        model: The audited model, if it has moved.
        tokenizer: Its tokenizer, if that has moved.
    """
    options = keywords(settings, model=model, tokenizer=tokenizer, cluster=cluster, shard=shard)
    run_and_print(lambda: byheart.explain(run, **options), explained=True)


def compare(
    *runs: Annotated[Path, Parameter(required=True)], out: Path, labels: Annotated[list[str] | None, _SEVERAL] = None
) -> None:
    """Compare audits of several models or checkpoints: what was gained, kept and forgotten.

    Args:
        runs: Audits of the same windows, in order of size or time.
        out: A new folder for the results.
        labels: A name for each audit. By default, its folder's.
    """
    run_and_print(lambda: byheart.compare(runs, out=out, labels=labels))


def forecast(
    predictor: Path,
    /,
    *corpus: Annotated[Path, Parameter(required=True)],
    out: Path,
    tokenizer: str | None = None,
    settings: Annotated[ForecastSettings | None, FLAGS] = None,
) -> None:
    """Say which text is at risk of being memorized, before anyone trains on it.

    Args:
        predictor: An explained audit's folder, or its predictor.json.
        corpus: Files, folders or globs, as for audit.
        out: A new folder for the results. Repeat the command to resume.
        tokenizer: That audit's tokenizer, if it has moved.
    """
    run_and_print(lambda: byheart.forecast(predictor, corpus, out=out, tokenizer=tokenizer, **keywords(settings)))


def train_classifier(
    *,
    prose: Annotated[list[Path], _SEVERAL],
    code: Annotated[list[Path], _SEVERAL],
    out: Path,
    settings: Annotated[ClassifierSettings | None, FLAGS] = None,
) -> None:
    """Fine-tune DistilBERT to tell code from prose, for explain --classifier.

    Args:
        prose: A corpus of natural language.
        code: A corpus of code.
        out: A new folder for the results.
    """
    run_and_print(lambda: byheart.train_classifier(prose=prose, code=code, out=out, **keywords(settings)))
