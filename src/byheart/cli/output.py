"""A run's answer, on standard output."""

import sys

from rich.console import Console
from rich.table import Table

from byheart.report import document as story_parts
from byheart.report.document import Document
from byheart.report.formatting import count, listed, one_line
from byheart.report.lm import explanation
from byheart.report.lm.evidence import gather, leaks
from byheart.report.lm.headline import LABELS
from byheart.report.lm.rates import overview
from byheart.report.lm.sentences import answer
from byheart.report.registry import story
from byheart.runs.escapes import inert
from byheart.runs.run import EVIDENCE, REPORT, Run, is_redacted

_EXAMPLES = 5


def print_answer(run: Run, *, explained: bool = False) -> None:
    """With `explained`, an audit's answer is what `explain` added to it."""
    if run.manifest["command"] == "audit" and not explained:
        _print_audit(run)
    else:
        _print_story(explanation.tell(run) if explained else story(run))
    print_lines(f"\nReport: {one_line(str(run.path / REPORT))}")
    if (run.path / EVIDENCE).exists():
        print_lines(
            f"Evidence: {one_line(str(run.path / EVIDENCE))}",
            f"Only {REPORT} is for forwarding. The evidence and the rest of the folder hold training data.",
        )
    elif is_redacted(run):
        print_lines(f"The run is redacted. Only {REPORT} is for forwarding: the folder still holds training data.")


def print_lines(*lines: str) -> None:
    for line in lines:
        _console().print(inert(line), soft_wrap=True)


def _print_story(told: Document) -> None:
    console = _console()
    console.print(one_line(told.headline), style="bold")
    for paragraph in told.paragraphs:
        console.print(one_line(paragraph), end="\n\n")
    _print_table(console, told.table)
    console.print(one_line(" ".join(told.limits)))


def _print_table(console: Console, content: story_parts.Table) -> None:
    table = Table(box=None, pad_edge=False)
    for number, heading in enumerate(content.headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*map(one_line, row))
    if content.rows:
        console.print(table)
        console.print()


def print_outcomes(audits: list[Run]) -> None:
    """Those of several checkpoints, the worst first."""
    for outcome, label in LABELS.items():
        if names := [each.path.name for each in audits if each.summary["outcome"] == outcome]:
            _console().print(one_line(f"{label}: {listed(names)}."), style="bold")
    _print_doubts(list(dict.fromkeys(doubt for each in audits for doubt in each.summary["doubts"])))
    _console().print()


def _print_doubts(doubts: list[str]) -> None:
    for doubt in doubts:
        _console().print(one_line(f"Doubt: {doubt}"))


def _print_audit(run: Run) -> None:
    console, said = _console(), answer(run)
    console.print(one_line(said.headline), style="bold", soft_wrap=True)
    _print_doubts(said.doubts)
    for warning in said.warnings:
        console.print(one_line(warning))
    console.print()
    _print_table(console, overview(run.summary, differences=False))
    _print_findings(run)
    for sentence in (*said.remarks, *said.coverage):
        console.print(one_line(sentence))


def _print_findings(run: Run) -> None:
    """Where the worst ones are, without their text."""
    sections = [
        *filter(None, (leaks(run, test, _EXAMPLES) for test in ("secrets", "answers"))),
        *gather(run, _EXAMPLES),
    ]
    findings = [finding for section in sections for finding in section.findings][:_EXAMPLES]
    if not findings:
        return
    total = sum(section.distinct for section in sections)
    print_lines("Findings:" if total == len(findings) else f"The first {len(findings)} of {total:,} findings:")
    for finding in findings:
        row = finding.passage
        facts = f"document {row['document']}, offset {row['offset']}, {count(row['duplicates'], 'copy', 'copies')}"
        print_lines(one_line(f"  {row['kind']}: {finding.places[0]} ({facts}, {row['category']})"))
    print_lines("")


def _console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may not have every character
    # Outside a terminal a sentence stays on one line, where grep can find it.
    piped = not sys.stdout.isatty()
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=piped, width=200 if piped else None)
