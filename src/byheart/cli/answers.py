"""A run's answer, on standard output."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from byheart.report import story as story_parts
from byheart.report.lm import explanation
from byheart.report.lm.evidence import gather, leaks
from byheart.report.lm.sentences import answer
from byheart.report.lm.tests import interval
from byheart.report.stories import story
from byheart.report.story import Story
from byheart.report.words import count, inert, one_line, percent
from byheart.runs.run import EVIDENCE, REPORT, Run

_EXAMPLES = 3
_PROMPT_CHARACTERS, _TEXT_CHARACTERS = 40, 100


def print_answer(run: Run, *, explained: bool = False) -> None:
    """With `explained`, an audit's answer is what `explain` added to it."""
    if run.manifest["command"] == "audit" and not explained:
        _print_audit(run, run.summary["redact"])
    else:
        _print_story(explanation.tell(run) if explained else story(run))
    print_lines(f"\nReport: {one_line(str(run.path / REPORT))}")
    if (run.path / EVIDENCE).exists():
        print_lines(
            f"Evidence: {one_line(str(run.path / EVIDENCE))}",
            f"Only {REPORT} is for forwarding. The evidence and the rest of the folder hold training data.",
        )


def print_lines(*lines: str) -> None:
    for line in lines:
        _console().print(inert(line), soft_wrap=True)


def _print_story(told: Story) -> None:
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


def _print_audit(run: Run, redact: bool) -> None:
    console, said = _console(), answer(run, redact)
    console.print(" ".join([said.headline, *said.warnings]), style="bold")
    console.print("\n\n".join(said.finding), end="\n\n")
    _print_table(console, said.overview)
    console.print(one_line(" ".join(said.coverage)), end="\n\n")
    table = Table("category", "the text is", box=None, pad_edge=False)
    for heading in ("reproduced", "tested", "rate", "95% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, rate in said.categories.items():
        share = [percent(rate["rate"]), interval(rate)] if rate["tested"] else ["-", "-"]
        table.add_row(name, said.meanings[name].split(":")[0], f"{rate['extracted']:,}", f"{rate['tested']:,}", *share)
    console.print(table)
    sections = [
        *filter(None, (leaks(run, test, _EXAMPLES) for test in ("secrets", "answers"))),
        *gather(run, _EXAMPLES),
    ]
    findings = [finding for section in sections for finding in section.findings][:_EXAMPLES]
    if findings:
        console.print("\nThe rarest passages" + (":" if redact else ", as prompt >>> reproduced text:"))
    for finding in findings:
        passage = finding.passage
        facts = filter(None, [passage.get("kind"), passage["category"], count(passage["duplicates"], "copy", "copies")])
        console.print(f"  {one_line(finding.places[0])} ({', '.join(facts)})", soft_wrap=True)
        excerpt = Text.assemble(
            "    ",
            (one_line(passage["prompt"][-_PROMPT_CHARACTERS:]), "dim"),
            " >>> ",
            (one_line(passage["text"][:_TEXT_CHARACTERS]), "yellow"),
            "..." if len(passage["text"]) > _TEXT_CHARACTERS else "",
        )
        if not redact:
            console.print(excerpt, soft_wrap=True)
    console.print("\n" + " ".join(said.limits))


def _console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may not have every character
    # Outside a terminal a sentence stays on one line, where grep can find it.
    piped = not sys.stdout.isatty()
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=piped, width=200 if piped else None)
