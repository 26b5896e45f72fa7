"""A run's answer, on standard output."""

from collections.abc import Iterable

import rich.table

from byheart.cli.console import print_lines, standard_output
from byheart.report.document import Document, FindingGroup, Table
from byheart.report.formatting import count, listed, one_line
from byheart.report.lm.headline import LABELS, kind_name
from byheart.report.registry import build
from byheart.runs.run import EVIDENCE, REPORT, Run, is_redacted

_EXAMPLES = 5
_MATCHES = {"sampled": ", under sampling", "near": ", nearly or in part"}


def print_answer(run: Run, *, explained: bool = False) -> None:
    """With `explained`, the answer is what `explain` added to the run."""
    document = build(run)
    _print_document(document.appendix if explained and document.appendix else document)
    print_lines(f"\nReport: {one_line(str(run.path / REPORT))}")
    if (run.path / EVIDENCE).exists():
        print_lines(
            f"Evidence: {one_line(str(run.path / EVIDENCE))}",
            f"Only {REPORT} is for forwarding. The evidence and the rest of the folder hold training data.",
        )
    elif is_redacted(run):
        print_lines(f"The run is redacted. Only {REPORT} is for forwarding: the folder still holds training data.")


def print_outcomes(audits: list[Run]) -> None:
    """Those of several checkpoints, the worst first."""
    for outcome, label in LABELS.items():
        if names := [each.path.name for each in audits if each.summary["outcome"] == outcome]:
            _print_sentences([f"{label}: {listed(names)}."], style="bold")
    _print_sentences(dict.fromkeys(f"Doubt: {doubt}" for each in audits for doubt in each.summary["doubts"]))
    print_lines("")


def _print_document(document: Document) -> None:
    _print_sentences([document.headline], style="bold")
    _print_sentences([*(f"Doubt: {doubt}" for doubt in document.doubts), *document.warnings, ""])
    _print_sentences(document.paragraphs, end="\n\n")
    _print_table(document.table)
    _print_findings(document.findings or [])
    _print_sentences(document.remarks)
    _print_sentences(document.coverage.facts if document.coverage else [" ".join(document.limits)])


def _print_sentences(sentences: Iterable[str], end: str = "\n", style: str | None = None) -> None:
    for sentence in sentences:
        standard_output().print(one_line(sentence), end=end, style=style)


def _print_table(content: Table) -> None:
    table = rich.table.Table(box=None, pad_edge=False)
    shown = [number for number, heading in enumerate(content.headings) if heading not in content.page_only]
    for number in shown:
        table.add_column(content.headings[number], justify="right" if number else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*(one_line(row[number]) for number in shown))
    if content.rows:
        standard_output().print(table)
        print_lines("")


def _print_findings(groups: list[FindingGroup]) -> None:
    """Where the worst ones are, without their text."""
    rows, total = [row for group in groups for row in group.rows][:_EXAMPLES], sum(group.total for group in groups)
    if not rows:
        return
    print_lines("Findings:" if total == len(rows) else f"The first {len(rows)} of {total:,} findings:")
    for row in rows:
        facts = filter(None, [f"finding {row['finding']}", count(row["duplicates"], "copy", "copies"), row["category"]])
        how = _MATCHES.get(row["match"], "")
        whose = f" of {row['subject']}" if row["subject"] else ""
        print_lines(one_line(f"  {kind_name(row['kind'])}{whose}{how}: {row['places'][0]} ({', '.join(facts)})"))
    print_lines("")
