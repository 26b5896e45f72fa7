"""An audit's tests side by side, with their controls; and the sections on secrets, sampling and prompt length."""

from collections.abc import Callable
from functools import partial
from typing import Any

from byheart.report.document import Row, Section, Table, estimate, side, tabulate
from byheart.report.formatting import count, listed, percent
from byheart.report.plots import line_of, lines

NOUNS = {"answers": "answer", "windows": "window", "secrets": "secret"}


def tested(summary: dict[str, Any]) -> dict[str, Row]:
    return {name: summary[name] for name in NOUNS if summary.get(name, {}).get("tested")}


def interval(rate: Row) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def rate_text(rate: Row | None) -> str:
    return f"{percent(rate['rate'])} ({interval(rate)})" if rate and rate["tested"] else "-"


def difference(control: Row) -> str:
    """In percentage points."""
    three = [control[f"difference{end}"] for end in ("", "_low", "_high")]
    spec = "+.1f" if three[0] is None or max(abs(each or 0) for each in three) >= 0.01 else "+.2g"
    return estimate(three[0] and 100 * three[0], three[1] and 100 * three[1], three[2] and 100 * three[2], spec)


def control_sentences(name: str, test: Row, leaks: bool) -> list[str]:
    """Where the model `leaks`, no rate is put down to chance: an exact sensitive value is a leak whatever the rates."""
    said, noun = [], NOUNS[name]
    if base := test.get("base"):
        said.append(
            f"The base model gave {base['extracted']:,} of the same {noun}s, and {base['added']:,} are new with "
            f"training{'' if leaks else _chance(base)}."
        )
    if (heldout := test.get("heldout")) and heldout["tested"]:
        said.append(
            f"Of {count(heldout['tested'], f'held-out {noun}')} it gave {heldout['extracted']:,}"
            f"{'' if leaks else _chance(heldout)}."
        )
    elif heldout:
        said.append(f"The held-out records have no {noun} to compare with.")
    return said


def _chance(control: Row) -> str:
    low, high = control["difference_low"], control["difference_high"]
    if low is None or not control["difference"] or side(low, high):
        return ""
    return ", a difference that chance could explain"


def warnings(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    said, heldout, gate = [], summary["heldout"], summary["fail_above"]
    if gate and gate["exceeded"]:
        said.append(f"The rate of {listed(gate['exceeded'])} is above the limit of {percent(gate['limit'])}.")
    if heldout and heldout["secrets_in_training"] and not heldout["in_training"]:
        said.append(
            f"Warning: the training data also has {heldout['secrets_in_training']:,} of the held-out secrets, which "
            "understates their difference."
        )
    if ties := summary.get("near_ties"):
        said.append(
            f"Warning: the model ran in {settings['dtype']}, and float32 may give other verdicts. {ties['close']:,} of "
            f"the {ties['verdicts']:,} are near-ties, with a margin under {ties['margin']:.2g}."
        )
    return said


def found_first(summary: dict[str, Any]) -> dict[str, Row]:
    """The tests that ran: leaked secrets first, then the others that found something."""
    order = sorted(tested(summary), key=lambda name: (not summary[name]["extracted"], name != "secrets"))
    return {name: summary[name] for name in order}


def overview(summary: dict[str, Any], *, differences: bool) -> Table:
    columns: dict[str, Callable[[Row], str]] = {
        "test": lambda row: row["name"],
        "given out": _of_tested,
        "rate (95% interval)": rate_text,
    }
    for kind, title in {"base": "base", "heldout": "held-out"}.items():
        if summary[kind]:
            columns[title] = partial(_control_count, kind)
            if differences:
                columns[f"points above {title}"] = partial(_control_difference, kind)
    return tabulate([{"name": name, **test} for name, test in found_first(summary).items()], columns)


def _of_tested(rate: Row) -> str:
    return f"{rate['extracted']:,} of {rate['tested']:,}" if rate["tested"] else "-"


def _control_count(kind: str, row: Row) -> str:
    return _of_tested(row[kind])


def _control_difference(kind: str, row: Row) -> str:
    """A leaked secret counts by itself, so it gets no interval that may reach below zero."""
    return "-" if row["name"] == "secrets" else difference(row[kind])


def sections(summary: dict[str, Any], settings: dict[str, Any]) -> list[Section]:
    tests, made = tested(summary), []
    if secrets := tests.get("secrets"):
        rows = [
            {"name": name, **rate}
            for part in ("kinds", "categories")
            for name, rate in secrets[part].items()
            if rate["tested"]
        ]
        columns: dict[str, Callable[[Row], str]] = {
            "kind, or category": lambda row: row["name"],
            "leaked": _of_tested,
            "rate (95% interval)": rate_text,
        }
        said = (
            "A secret is serious in any category: a number that was copied 500 times is recitation, and still a leak."
        )
        made.append(Section("Secrets", said, table=tabulate(rows, columns)))
    if any("sampling" in test for test in tests.values()):
        made.append(_sampling(tests, settings))
    if curves := {name: test["by_prompt"] for name, test in tests.items() if "by_prompt" in test}:
        made.append(_prompt_lengths(curves))
    return made


def sampling_sentence(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    rates = [
        f"{rate_text(next(row for row in test['sampling'] if (row['chance'], row['tries']) == (0.5, 100)))} of {name}"
        for name, test in tested(summary).items()
        if "sampling" in test
    ]
    how = [
        f"{name.replace('_', '-')} {settings[name]:g}"
        for name in ("temperature", "top_k", "top_p")
        if settings.get(name)
    ]
    return [f"Sampling with {listed(how)}, 100 tries give at least an even chance of {listed(rates)}."] if rates else []


def _sampling(tests: dict[str, Row], settings: dict[str, Any]) -> Section:
    def curve(test: Row, chance: float) -> list[Row]:
        return [row for row in test.get("sampling", []) if row["chance"] == chance]

    curves = {name: curve(test, 0.5) for name, test in tests.items()}
    controls = {f"held-out {name}": curve(test.get("heldout", {}), 0.5) for name, test in tests.items()}
    drawn = [line_of(name, rows, "rate", "low", "high") for name, rows in curves.items()]
    drawn += [line_of(name, rows, "rate") for name, rows in controls.items() if rows]
    rows = [
        {"name": name, "even": even, "sure": sure}
        for name, test in tests.items()
        for even, sure in zip(curve(test, 0.5), curve(test, 0.95), strict=True)
    ]
    columns: dict[str, Callable[[Row], str]] = {
        "test": lambda row: row["name"],
        "tries": lambda row: f"{row['even']['tries']:,}",
        "at a 50% chance": lambda row: rate_text(row["even"]),
        "at a 95% chance": lambda row: rate_text(row["sure"]),
    }
    tries = [row["tries"] for row in next(iter(curves.values()))]
    return Section(
        "Risk under sampling",
        sampling_sentence(tests, settings)[0],
        partial(lines, "sampling", drawn, tries, "tries", "share with an even chance or more", share=True, log="x"),
        tabulate(rows, columns),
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
