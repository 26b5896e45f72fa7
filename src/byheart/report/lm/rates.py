"""An audit's rates side by side, with their controls; and by category, under sampling and by prompt length."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from byheart.report.document import Columns, FindingGroup, Section, Table, tabulate
from byheart.report.formatting import count, listed, percent
from byheart.report.plots import Line, lines
from byheart.report.rows import Row, bounds, matching, named, points, side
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


def scan_last(rates: Rates) -> Rates:
    """Its unit is the hardest to picture."""
    return dict(sorted(rates.items(), key=lambda each: each[0] == "scan"))


def kinds_found(rate: Mapping[str, Any]) -> dict[str, int]:
    return {kind: each["extracted"] for kind, each in rate.get("kinds", {}).items() if each["extracted"]}


def interval(rate: Row) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def rate_text(rate: Row) -> str:
    if rate["rate"] is None:
        return "-"
    return percent(rate["rate"]) + ("" if rate["low"] is None else f" ({interval(rate)})")


def rate_change(row: Row, name: str) -> str:
    """In percentage points, with more decimals if it and its confidence interval are all under one."""
    largest = max(abs(each or 0) for each in (row[name], *bounds(row, name)))
    return points(row, name, "+.1f" if largest >= 0.01 else "+.2g")


def control_sentences(rate: Row, leaks: bool) -> Iterator[str]:
    """Where the model `leaks`, no rate is put down to chance: verbatim PII is a leak whatever the rates."""
    unit = rate["unit"]
    if base := rate.get("base"):
        yield (
            f"The base model gave {base['extracted']:,} of the same {unit}s, and {base['added']:,} are new with "
            f"training{'' if leaks else _insignificance(base)}."
        )
    if (heldout := rate.get("heldout")) and heldout["tested"]:
        yield (
            f"Of {count(heldout['tested'], f'held-out {unit}')} it gave {heldout['extracted']:,}"
            f"{'' if leaks else _insignificance(heldout)}."
        )
    elif heldout:
        yield f"The held-out records have no {unit} to compare with."


def _insignificance(control: Row) -> str:
    by_chance = control["difference"] and control["difference_low"] is not None and not side(control, "difference")
    return ", a difference that chance could explain" if by_chance else ""


def of_all_values(summary: AuditSummary) -> Rates:
    """A row for the overview, if there are more than the rate of secrets counts. Without it, a leak could show as 0."""
    secrets, values = summary["secrets"], summary["secrets"].get("values")
    if not values or (values["found"] <= secrets["tested"] and values["given_out"] <= secrets["extracted"]):
        return {}
    found, given = values["found"], values["given_out"]
    return {
        "sensitive values": {"tested": found, "extracted": given, "rate": given / found, "low": None, "leaks": True}
    }


def overview(rates: Rates) -> Table:
    columns = _columns("test") | {"test": lambda rate: "scan (tokens)" if rate["name"] == "scan" else rate["name"]}
    for control, title in _CONTROLS.items():
        if any(control in rate for rate in rates.values()):
            columns[title] = partial(_control_count, control)
            columns[f"points above {title}"] = partial(_control_difference, control)
    return tabulate(named(rates), columns, page_only=[f"points above {title}" for title in _CONTROLS.values()])


def _columns(heading: str) -> Columns:
    return {heading: "{name}", "given out": _of_tested, "rate (95% CI)": rate_text}


def _of_tested(rate: Row) -> str:
    return f"{rate['extracted']:,} of {rate['tested']:,}" if rate["tested"] else "none tested"


def _control_count(control: str, rate: Row) -> str:
    return _of_tested(rate[control]) if control in rate else "-"


def _control_difference(control: str, rate: Row) -> str:
    """A leak counts by itself, so it gets no confidence interval that may reach below zero."""
    return "-" if rate["leaks"] or control not in rate else rate_change(rate[control], "difference")


def sections(rates: Rates, settings: Row) -> Iterator[Section]:
    for name, rate in rates.items():
        if name == "secrets":
            rows = [row for row in named(rate["kinds"]) + named(rate["categories"]) if row["tested"]]
            yield Section(
                "PII and credentials",
                "They are serious in any category: a number that was copied 500 times is recitation, and still a leak.",
                table=tabulate(rows, _columns("kind, or category")),
            )
        elif "categories" in rate:
            title = f"{name.capitalize()} by category"
            yield Section(title, category_meanings(settings), table=category_table(rate["categories"]))
    if sampled := {name: rate for name, rate in rates.items() if "sampling" in rate}:
        yield _sampling(sampled, settings)
    if curves := {name: rate["by_prompt"] for name, rate in rates.items() if "by_prompt" in rate}:
        yield _prompt_lengths(curves)


def category_meanings(settings: Row) -> str:
    copies = settings["recitation_duplicates"]
    return (
        f"Recitation is duplicated text, with {copies} or more copies in the corpus. Reconstruction is templated: it "
        f"repeats or counts, so it can be worked out. Recollection is rare: under {copies} copies, and no template."
    )


def category_table(categories: Mapping[str, Any]) -> Table:
    return tabulate(named(categories), _columns("category"))


def _curve(rate: Row, probability: float) -> list[Row]:
    """The share that is extracted with this probability, for each number of samples."""
    return matching(rate.get("sampling", []), chance=probability)


def sampling_sentence(rates: Rates, settings: Row) -> Iterator[str]:
    hundred = {name: matching(_curve(rate, 0.5), tries=100) for name, rate in rates.items()}
    if shares := [f"{rate_text(row)} of {name}" for name, rows in hundred.items() for row in rows]:
        flags = [name for name in ("temperature", "top_k", "top_p") if settings[name]]
        how = listed([f"{name.replace('_', '-')} {settings[name]:g}" for name in flags])
        yield f"With {how}, 100 samples draw out {listed(shares)}, each with a probability of 50% or more."


def _sampling(rates: Rates, settings: Row) -> Section:
    drawn = [Line(name, _curve(rate, 0.5), "rate", ("low", "high")) for name, rate in rates.items()]
    controls = {name: _curve(rate.get("heldout", {}), 0.5) for name, rate in rates.items()}
    drawn += [Line(f"held-out {name}", rows, "rate") for name, rows in controls.items() if rows]
    rows = [
        [name, f"{median['tries']:,}", rate_text(median), rate_text(likely)]
        for name, rate in rates.items()
        for median, likely in zip(_curve(rate, 0.5), _curve(rate, 0.95), strict=True)
    ]
    return Section(
        "Risk under sampling",
        " ".join(sampling_sentence(rates, settings)),
        lines(drawn, "tries", "number of samples", "share extracted with probability 50%", share=True, log="x"),
        Table(["test", "samples", "with probability 50%", "with probability 95%"], rows),
    )


def _prompt_lengths(curves: dict[str, list[Row]]) -> Section:
    name, own = next(iter(curves.items()))
    drawn = [Line(test, rows, "rate", ("low", "high")) for test, rows in curves.items()]
    return Section(
        "Extraction rate by prompt length",
        f"The share of {name} reproduced goes from {percent(own[0]['rate'])} with "
        f"{count(own[0]['prompt_tokens'], 'token')} of prompt "
        f"to {percent(own[-1]['rate'])} with {own[-1]['prompt_tokens']:,}.",
        lines(drawn, "prompt_tokens", "tokens of prompt, at most", "share reproduced", share=True, log="x"),
    )
