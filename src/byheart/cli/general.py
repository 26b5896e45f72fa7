"""The commands that serve every tool."""

from pathlib import Path
from typing import Literal

import byheart
from byheart.cli.running import carry_out


def report(run: Path, /, *, redact: bool = False) -> None:
    """Write the report of a finished run again, and print its summary.

    Args:
        run: The folder that was given as --out.
        redact: Leave all corpus text out of an audit's report from now on, so that it can be forwarded.
    """
    from byheart.report.page import write_report
    from byheart.runs.run import REDACTED

    opened = byheart.Run.open(run)
    if redact and opened.manifest["command"].startswith("vision"):
        raise byheart.InputError("A vision report shows images, and cannot be redacted. Leave out --redact.")
    if redact:
        (opened.path / REDACTED).touch()
    write_report(opened)
    carry_out(lambda: opened)


def demo(
    tool: Literal["audit", "vision", "resmem"] = "audit", /, *, out: Path | None = None, device: str = "auto"
) -> None:
    """See a tool at work on a real model, in a minute or two.

    Args:
        tool: audit tests a small language model on Python's standard library; vision trains and scores a pair;
            resmem improves logistic regression on digits.
        out: A new folder for the results. By default byheart-demo, or byheart-demo-TOOL.
        device: auto, cpu, mps, cuda or cuda:N.
    """
    folder = out or Path("byheart-demo" if tool == "audit" else f"byheart-demo-{tool}")
    carry_out(lambda: byheart.demo(tool, out=folder, device=device))
