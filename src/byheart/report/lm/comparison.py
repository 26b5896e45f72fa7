"""The report of `compare`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from byheart.report.document import Columns, Document, Section, Table, tabulate
from byheart.report.formatting import count, listed, percent
from byheart.report.lm.explanation import SOURCE
from byheart.report.lm.rates import rate_change, rate_text
from byheart.report.lm.windows import COLOURS
from byheart.report.plots import legend_above, name_steps
from byheart.report.rows import Row, matching, side
from byheart.report.svg import QUIET, Chart
from byheart.runs.findings import SEVERITIES
from byheart.runs.run import Run

_TRANSITIONS = {"kept": QUIET, "gained": "#c4501b", "forgotten": "#2f6fb0"}
_FATES = ["new", "fixed", "remaining"]
_NAMED = 5  # new findings of high severity, in the sentence
_LISTED = 100  # and in the table
_LIMITS = [
    "An early checkpoint is tested on all the text, including any that it had not yet seen.",
    "What is fixed or forgotten was not given out in the ways that the audits try. Other ways may still draw it out.",
]


def build(run: Run) -> Document:
    summary = run.summary
    names, doubts = [each["run"] for each in summary["runs"]], summary["doubts"]
    document = _of_rates(summary) if summary["counts"] else _of_findings(summary)
    warning = f"Inconclusive: the counts of {listed(list(doubts))} may be too low. " if doubts else ""
    paragraphs = [f"Doubt about {name}: {doubt}" for name, own_doubts in doubts.items() for doubt in own_doubts]
    sections = []
    if "findings" in summary["tables"]:
        worst = matching(run.table("findings").to_pylist(), change="new", severity="high")
        paragraphs += _findings(summary["findings"], worst, names)
        sections += [_new_findings(worst, names[-1])] if worst else []
    return replace(
        document,
        headline=warning + document.headline,
        paragraphs=paragraphs + document.paragraphs,
        sections=sections + document.sections,
    )


def _subject(summary: Row) -> str:
    return f"Comparison of {count(len(summary['runs']), 'audit')} against {summary['corpus']}"


def _findings(fates: Row, worst: list[Row], names: list[str]) -> Iterator[str]:
    """`worst` are the new ones of high severity."""
    named = [f"{row['finding']} ({row['kind']}, {row['place']})" for row in worst[:_NAMED]]
    named += [f"{len(worst) - _NAMED:,} more"] if len(worst) > _NAMED else []
    tallies = [_by_severity(fates[fate], fate) for fate in _FATES]
    yield f"Findings from {names[0]} to {names[-1]}: {listed(tallies)}." + (
        f" New and of high severity: {listed(named)}." if worst else ""
    )
    for end, own, other in (("last", names[-1], names[0]), ("first", names[0], names[-1])):
        if sum((severities := fates["left_out"][end]).values()):
            yield (
                f"Findings of {own} that {other} did not look for in the same way: "
                f"{_by_severity(severities, 'left out')}. The report of {own} has them."
            )


def _by_severity(severities: dict[str, int], fate: str) -> str:
    each = ", ".join(f"{severities[name]:,} {name}" for name in SEVERITIES if severities[name])
    return f"{sum(severities.values()):,} {fate} ({each})" if each else f"0 {fate}"


def _new_findings(worst: list[Row], last: str) -> Section:
    shown = f"These are the first {_LISTED} of {len(worst):,}. " if len(worst) > _LISTED else ""
    return Section(
        "New findings of high severity",
        f"{shown}The ids are those of the audit {last}, and byheart replay shows the text of each.",
        table=tabulate(worst[:_LISTED], {name: f"{{{name}}}" for name in ("finding", "kind", "match", "place")}),
    )


def _of_findings(summary: Row) -> Document:
    """For audits that have no window, answer or secret in common."""
    fates, first, last = summary["findings"], summary["runs"][0]["run"], summary["runs"][-1]["run"]
    new, fixed, remaining = (sum(fates[fate].values()) for fate in _FATES)
    return Document(
        _subject(summary),
        f"From {first} to {last}: {count(new, 'new finding')}, {fixed:,} fixed and {remaining:,} remaining.",
        [*_precision(summary["runs"]), *_left_out(summary)],
        Table(["findings", *SEVERITIES], [[fate, *(f"{fates[fate][s]:,}" for s in SEVERITIES)] for fate in _FATES]),
        _LIMITS,
        [],
        SOURCE,
    )


def _of_rates(summary: Row) -> Document:
    test, *others = dict.fromkeys(row["test"] for row in summary["counts"])
    counts = {name: matching(summary["counts"], test=test, category=name) for name in ("all", *COLOURS)}
    totals, names = counts.pop("all"), [each["run"] for each in summary["runs"]]
    changes = matching(summary["changes"], test=test, category="all")
    first, last, whole, steps = totals[0], totals[-1], changes[-1], changes[: len(names) - 1]
    direction = {1: "a rise", -1: "a fall", 0: "which chance could explain"}[side(whole, "change")]
    direction = direction if whole["low"] is not None else "for which one document gives no confidence interval"
    growth = [f"{name} from {rows[0]['extracted']:,} to {rows[-1]['extracted']:,}" for name, rows in counts.items()]
    rare = [percent(counts["recollection"][at]["share"] or 0) for at in (0, -1)]
    by_run = [
        [total["run"], f"{total['extracted']:,}", rate_text(total), *map(_count_and_share, categories)]
        for total, *categories in zip(totals, *counts.values(), strict=True)
    ]
    by_change: Columns = {
        "from, to": "{before} \N{RIGHTWARDS ARROW} {after}",
        "of": "{test}: {category}",
        "kept": "{kept:,}",
        "gained": "{gained:,}",
        "forgotten": "{forgotten:,}",
        "change in points": lambda row: rate_change(row, "change"),
    }
    tallies = {name: [row["extracted"] for row in rows] for name, rows in counts.items()}
    shares = {name: [row["share"] or 0 for row in rows] for name, rows in counts.items()}
    transitions = {name: [-row[name] if name == "forgotten" else row[name] for row in steps] for name in _TRANSITIONS}
    possible = f", of {summary['possible']:,}" if test == "windows" else ""
    return Document(
        _subject(summary),
        f"From {names[0]} to {names[-1]}, reproduced {test} go from {first['extracted']:,} to "
        f"{last['extracted']:,} of {first['tested']:,}.",
        [
            f"The rate changes by {rate_change(whole, 'change')} points, {direction}: {whole['gained']:,} {test} were "
            f"gained, {whole['kept']:,} kept and {whole['forgotten']:,} forgotten.",
            *(_other(summary, each) for each in others),
            *_precision(summary["runs"]),
            f"Every audit tested the same {first['tested']:,} {test}{possible}.",
            *_left_out(summary),
        ],
        Table(["audit", "reproduced", "rate (95% CI)", *counts], by_run),
        [*_LIMITS, "The 95% CIs are clustered by document with its copies, and do not cover another training run."],
        [
            Section(
                "Counts by category",
                f"The counts go: {listed(growth)}.",
                _stacks(names, tallies, COLOURS, f"{test} reproduced"),
            ),
            Section(
                "Shares by category",
                f"Recollection, the rare text, goes from {rare[0]} to {rare[1]} of what is reproduced.",
                _stacks(names, shares, COLOURS, "share of those reproduced", share=True),
            ),
            Section(
                "Gained, kept and forgotten",
                f"From each audit to the next, {sum(transitions['gained']):,} {test} were gained in all, and "
                f"{-sum(transitions['forgotten']):,} forgotten.",
                _stacks(names[1:], transitions, _TRANSITIONS, f"{test}, against the audit before"),
                tabulate([row for row in summary["changes"] if row["change"] is not None], by_change),
            ),
        ],
        SOURCE,
    )


def _precision(runs: list[Row]) -> Iterator[str]:
    if halved := listed([f"{each['run']} ran in {each['dtype']}" for each in runs if each["dtype"] != "float32"]):
        yield f"Warning: {halved}. Half precision changes results by itself, so it may account for the difference."


def _left_out(summary: Row) -> Iterator[str]:
    if not summary["same_tokens"]:
        yield "The audits rendered the records differently, so answers are lined up by their order in each record."
    if left_out := [count(number, test.removesuffix("s")) for test, number in summary["left_out"].items()]:
        yield f"Left out, since not every audit tested them: {listed(left_out)}. Each audit's report has them."
    if (prompts := summary["prompts"]) and prompts["left_out"]:
        yield (
            f"A leak in a generated reply counts only for the {count(prompts['compared'], 'prompt')} that every audit "
            f"used, which leaves out {prompts['left_out']:,}."
        )


def _other(summary: Row, test: str) -> str:
    counts, changes = (matching(summary[table], test=test, category="all") for table in ("counts", "changes"))
    return (
        f"{'Leaked' if test == 'secrets' else 'Reproduced'} {test} go from {counts[0]['extracted']:,} to "
        f"{counts[-1]['extracted']:,} of {counts[0]['tested']:,}, with {changes[-1]['gained']:,} gained: "
        f"a change of {rate_change(changes[-1], 'change')} points."
    )


def _count_and_share(row: Row) -> str:
    return f"{row['extracted']:,}" + (f" ({percent(row['share'])})" if row["extracted"] else "")


def _stacks(steps: list[str], parts: Row, colours: dict[str, str], ylabel: str, share: bool = False) -> Chart:
    def draw(axes: Axes) -> None:
        top = np.zeros(len(steps))
        for label, values in parts.items():
            bottom = np.where(np.less(values, 0), 0, top)
            axes.bar(range(len(steps)), values, 0.6, bottom, color=colours[label], label=label)
            top += np.maximum(values, 0)
        name_steps(axes, steps)
        axes.set(ylabel=ylabel, xlim=(-0.8, len(steps) - 0.2))
        if share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        legend_above(axes)

    return Chart(3.2, draw)
