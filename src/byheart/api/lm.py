"""The commands for language models."""

import os
from pathlib import Path
from typing import Any

from byheart.data.corpus import Corpus
from byheart.data.inputs import CorpusInput
from byheart.data.records import Format
from byheart.lm.settings import AuditSettings
from byheart.report.page import write_report
from byheart.runs.run import Run


def audit(
    model: Any,
    corpus: Corpus | CorpusInput,
    *,
    out: str | os.PathLike[str],
    tokenizer: Any = None,
    prompt_tokens: int = AuditSettings.prompt_tokens,
    continuation_tokens: int = AuditSettings.continuation_tokens,
    stride: int | None = None,
    sample: int | None = None,
    seed: int = AuditSettings.seed,
    recitation_duplicates: int = AuditSettings.recitation_duplicates,
    field: str | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    device: str = AuditSettings.device,
    batch_size: int | None = None,
    allow_pickle: bool = False,
    trust_remote_code: bool = False,
) -> Run:
    """Find which windows of `corpus` the model reproduces, and why. Repeat the call to resume it.

    `model` is a hub name, a folder or a live causal model from transformers, which comes back unchanged.
    `tokenizer` is given in the same ways, and defaults to the one saved with the model. `corpus` is files,
    folders or globs, a list of texts or records, a Hugging Face dataset or a `Corpus`. The other settings
    are the flags of `byheart audit`.
    """
    given = locals()
    settings = AuditSettings(**{name: given[name] for name in AuditSettings.__dataclass_fields__})
    from byheart.lm.audit import run_audit  # torch takes seconds to load, so settings are checked first

    run = run_audit(model, corpus, Path(out).expanduser(), tokenizer, settings)
    write_report(run)
    return run
