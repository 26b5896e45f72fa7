"""The commands for language models. Each imports its work when called, which keeps --help instant."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import byheart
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
    from byheart.cli.answers import print_audit
    from byheart.cli.watching import watching

    with watching():
        run = byheart.audit(model, corpus, out=out, tokenizer=tokenizer, **vars(settings or AuditSettings()))
    print_audit(run)


def report(run: Path, /) -> None:
    """Write the report of a finished run again, and print its summary.

    Args:
        run: The folder that was given as --out.
    """
    from byheart.cli.answers import print_audit
    from byheart.report.page import write_report

    opened = byheart.Run.open(run)
    write_report(opened)
    print_audit(opened)


def demo(*, out: Path = Path("byheart-demo"), device: str = AuditSettings.device) -> None:
    """Audit a small real model against Python's standard library, in about a minute.

    Args:
        out: A new folder for the results.
        device: auto, cpu, mps, cuda or cuda:N.
    """
    from byheart.cli.answers import print_audit
    from byheart.cli.watching import watching

    with watching():
        run = byheart.demo(out=out, device=device)
    print_audit(run)
