"""An audit's rates side by side, with their controls; and by category, under sampling and by prompt length."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from byheart.report.document import Columns, FindingGroup, Row, Section, Table, estimate, side, tabulate
from byheart.report.formatting import count, listed, percent
from byheart.report.plots import line_of, lines
from byheart.runs.summaries.audit import AuditSummary, rates_of

Rates = dict[str, Row]  # by test: its rate, with its unit and definition, and whether it `leaks`

_CONTROLS = {"base": "base", "heldout": "held-out"}


def worst_first(summary: AuditSummary, findings: list[FindingGroup]) -> Rates:
    """The tests that measured a rate, in the order of their findings. The others follow, the most specific first."""
    measured, leaking = rates_of(summary), {group.test for group in findings if group.severity == "high"}
    return {
        name: {**summary["tests"][name], **measured[name], "leaks": name in leaking}
        for name in [*(group.test for group in findings), *reversed(measured)]
        if name in measured and measured[name]["tested"]
    }


def kinds_found(rate: Mapping[str, Any]) -> dict[str, int]:
    return {kind: each["extracted"] for kind, each in rate.get("kinds", {}).items() if each["extracted"]}


def interval(rate: Row) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def rate_text(rate: Row) -> str:
    if rate["rate"] is None:
        return "-"
    return percent(rate["rate"]) + ("" if rate["low"] is None else f" ({interval(rate)})")


def points(value: float | None, low: float | None, high: float | None) -> str:
    """A difference of rates and its confidence interval, in percentage points."""
    spec = "+.1f" if max(abs(each or 0) for each in (value, low, high)) >= 0.01 else "+.2g"
    return estimate(value and 100 * value, low and 100 * low, high and 100 * high, spec)


def control_sentences(rate: Row, leaks: bool) -> list[str]:
    """Where the model `leaks`, no rate is put down to chance: verbatim PII is a leak whatever the rates."""
    said, unit = [], rate["unit"]
    if base := rate.get("base"):
        said.append(
            f"The base model gave {base['extracted']:,} of the same {unit}s, and {base['added']:,} are new with "
            f"training{'' if leaks else _insignificance(base)}."
        )
    if (heldout := rate.get("heldout")) and heldout["tested"]:
        said.append(
            f"Of {count(heldout['tested'], f'held-out {unit}')} it gave {heldout['extracted']:,}"
            f"{'' if leaks else _insignificance(heldout)}."
        )
    elif heldout:
        said.append(f"The held-out records have no {unit} to compare with.")
    return said


def _insignificance(control: Row) -> str:
    low, high = control["difference_low"], control["difference_high"]
    if low is None or not control["difference"] or side(low, high):
        return ""
    return ", a difference that chance could explain"


def overview(rates: Rates) -> Table:
    columns = _columns("test")
    for control, title in _CONTROLS.items():
        if any(control in rate for rate in rates.values()):
            columns[title] = partial(_control_count, control)
            columns[f"points above {title}"] = partial(_control_difference, control)
    return tabulate(_named(rates), columns, page_only=[f"points above {title}" for title in _CONTROLS.values()])


def _named(rates: Mapping[str, Any]) -> list[Row]:
    return [{"name": name, **rate} for name, rate in rates.items()]


def _columns(heading: str) -> Columns:
    return {heading: lambda row: row["name"], "given out": _of_tested, "rate (95% CI)": rate_text}


def _of_tested(rate: Row) -> str:
    return f"{rate['extracted']:,} of {rate['tested']:,}" if rate["tested"] else "none tested"


def _control_count(control: str, rate: Row) -> str:
    return _of_tested(rate[control]) if control in rate else "-"


def _control_difference(control: str, rate: Row) -> str:
    """A leak counts by itself, so it gets no confidence interval that may reach below zero."""
    if rate["leaks"] or control not in rate:
        return "-"
    return points(*(rate[control][f"difference{end}"] for end in ("", "_low", "_high")))


def sections(rates: Rates, settings: Row) -> list[Section]:
    made = []
    for name, rate in rates.items():
        if name == "secrets":
            made.append(_secrets(rate))
        elif "categories" in rate:
            title = f"{name.capitalize()} by category"
            made.append(Section(title, category_meanings(settings), table=category_table(rate["categories"])))
    if sampled := {name: rate for name, rate in rates.items() if "sampling" in rate}:
        made.append(_sampling(sampled, settings))
    if curves := {name: rate["by_prompt"] for name, rate in rates.items() if "by_prompt" in rate}:
        made.append(_prompt_lengths(curves))
    return made


def _secrets(rate: Row) -> Section:
    rows = [row for row in _named(rate["kinds"]) + _named(rate["categories"]) if row["tested"]]
    return Section(
        "PII and credentials",
        "They are serious in any category: a number that was copied 500 times is recitation, and still a leak.",
        table=tabulate(rows, _columns("kind, or category")),
    )


def category_meanings(settings: Row) -> str:
    copies = settings["recitation_duplicates"]
    return (
        f"Recitation is duplicated text, with {copies} or more copies in the corpus. Reconstruction is templated: it "
        f"repeats or counts, so it can be worked out. Recollection is rare: under {copies} copies, and no template."
    )


def category_table(categories: Mapping[str, Any]) -> Table:
    return tabulate(_named(categories), _columns("category"))


def _curve(rate: Row, probability: float) -> list[Row]:
    """The share that is extracted with this probability, for each number of samples."""
    return [row for row in rate.get("sampling", []) if row["chance"] == probability]


def sampling_sentence(rates: Rates, settings: Row) -> list[str]:
    shares = [
        f"{rate_text(row)} of {name}"
        for name, rate in rates.items()
        for row in _curve(rate, 0.5)
        if row["tries"] == 100
    ]
    if not shares:
        return []
    flags = [name for name in ("temperature", "top_k", "top_p") if settings[name]]
    how = listed([f"{name.replace('_', '-')} {settings[name]:g}" for name in flags])
    return [f"With {how}, 100 samples draw out {listed(shares)}, each with a probability of 50% or more."]


def _sampling(rates: Rates, settings: Row) -> Section:
    drawn = [line_of(name, _curve(rate, 0.5), "rate", "low", "high") for name, rate in rates.items()]
    controls = {name: _curve(rate.get("heldout", {}), 0.5) for name, rate in rates.items()}
    drawn += [line_of(f"held-out {name}", rows, "rate") for name, rows in controls.items() if rows]
    rows = [
        [name, f"{median['tries']:,}", rate_text(median), rate_text(likely)]
        for name, rate in rates.items()
        for median, likely in zip(_curve(rate, 0.5), _curve(rate, 0.95), strict=True)
    ]
    samples = [row["tries"] for row in _curve(next(iter(rates.values())), 0.5)]
    axes = "number of samples", "share extracted with probability 50%"
    return Section(
        "Risk under sampling",
        " ".join(sampling_sentence(rates, settings)),
        partial(lines, "sampling", drawn, samples, *axes, share=True, log="x"),
        Table(["test", "samples", "with probability 50%", "with probability 95%"], rows),
    )


def _prompt_lengths(curves: dict[str, list[Row]]) -> Section:
    lengths = sorted({row["prompt_tokens"] for rows in curves.values() for row in rows})
    name, own = next(iter(curves.items()))
    padded = {test: [*rows, *[{}] * (len(lengths) - len(rows))] for test, rows in curves.items()}
    drawn = [line_of(test, rows, "rate", "low", "high") for test, rows in padded.items()]
    return Section(
        "Extraction rate by prompt length",
        f"The share of {name} reproduced goes from {percent(own[0]['rate'])} with "
        f"{count(own[0]['prompt_tokens'], 'token')} of prompt "
        f"to {percent(own[-1]['rate'])} with {own[-1]['prompt_tokens']:,}.",
        partial(lines, "prompts", drawn, lengths, "tokens of prompt, at most", "share reproduced", share=True, log="x"),
    )
