"""The commands for language models."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import byheart
from byheart.cli.running import carry_out
from byheart.lm.settings import AuditSettings


def audit(
    model: str,
    /,
    *corpus: Annotated[Path, Parameter(required=True)],
    out: Path,
    tokenizer: str | None = None,
    settings: Annotated[AuditSettings | None, Parameter(name="*")] = None,
) -> None:
    """Find which of its training text a language model reproduces, and why.

    Args:
        model: A Hugging Face causal model, by hub name or folder.
        corpus: Files, folders or globs of JSONL, JSON, Parquet, CSV, TSV or plain text.
        out: A new folder for the results. Repeat the command to resume.
        tokenizer: A hub name or folder, if the tokenizer is not saved with the model.
    """
    options = vars(settings or AuditSettings())
    carry_out(lambda: byheart.audit(model, corpus, out=out, tokenizer=tokenizer, **options))
