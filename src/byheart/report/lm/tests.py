"""An audit's tests side by side, with their controls; and the sections on secrets, sampling and prompt length."""

from collections.abc import Callable
from functools import partial
from typing import Any

from byheart.report.plots import line_of, lines
from byheart.report.story import Row, Section, Table, estimate, side, tabulate
from byheart.report.words import count, listed, percent

NOUNS = {"answers": "answer", "windows": "window", "secrets": "secret"}  # the first that was tested leads the report

_REASONS = {
    "empty": "without a token",
    "no_prompt": "with no text before them",
    "untrained": "outside the loss mask, so not trained on",
    "past_limit": "past the length limit, so not trained on",
    "not_sampled": "not drawn in the sample",
}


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


def controlled_headline(name: str, test: Row) -> str | None:
    noun, kind = NOUNS[name], next((each for each in ("base", "heldout") if test.get(each, {}).get("tested")), None)
    if kind is None:
        return None
    control = test[kind]
    value, _, bounds = difference(control).partition(" (")
    bounds = f"95% interval: {bounds[:-1]}" if bounds else "one document gives no interval"
    if kind == "base":
        return f"Training changed the share of {noun}s that are reproduced by {value} points ({bounds})."
    return f"Trained {noun}s differ from held-out ones by {value} points in the share reproduced ({bounds})."


def control_sentences(name: str, test: Row, summary: dict[str, Any]) -> list[str]:
    said, noun = [], NOUNS[name]
    if base := test.get("base"):
        said.append(
            f"The base model gave {base['extracted']:,} of the same {noun}s, and {base['added']:,} are new with "
            f"training{_chance(base)}."
        )
    if (heldout := test.get("heldout")) and heldout["tested"]:
        said.append(
            f"Of {count(heldout['tested'], f'held-out {noun}')} it gave {heldout['extracted']:,}{_chance(heldout)}."
        )
    elif heldout:
        said.append(f"The held-out records have no {noun} to compare with.")
    return said


def _chance(control: Row) -> str:
    low, high = control["difference_low"], control["difference_high"]
    return "" if low is None or side(low, high) else ", a difference that chance could explain"


def other_tests(summary: dict[str, Any]) -> list[str]:
    """A sentence or two for each test that does not lead, and for secrets in any case."""
    said = []
    for number, (name, test) in enumerate(tested(summary).items()):
        if name == "secrets":
            kinds = [f"{rate['extracted']:,} {kind}" for kind, rate in test["kinds"].items() if rate["extracted"]]
            said.append(
                f"It gave away {test['extracted']:,} of {count(test['tested'], 'distinct secret')}"
                + (f" ({listed(kinds)}), whatever their category." if kinds else ".")
            )
            if test["only_volunteered"]:
                said.append(f"Of those, {test['only_volunteered']:,} came out only in a reply in its own words.")
        elif number:
            said.append(f"It also reproduced {test['extracted']:,} of {count(test['tested'], NOUNS[name])}.")
        if number:
            said += control_sentences(name, test, summary)
    return said


def coverage_sentences(summary: dict[str, Any]) -> list[str]:
    said, secrets, cut = [], summary.get("secrets"), summary["corpus"].get("cut", {})
    for name, noun in {"answers": "answer", "secrets": "place with a secret"}.items():
        if (test := summary.get(name)) and test["found"]:
            skipped = [f"{number:,} {_REASONS[reason]}" for reason, number in test["skipped"].items()]
            found = count(test["found"], noun, noun.replace("place", "places") if name == "secrets" else None)
            said.append(
                f"Of {found}, {test['found'] - sum(test['skipped'].values()):,} were tested"
                + (f"; skipped: {listed(skipped)}." if skipped else ".")
            )
            said += [f"The model's context cut {test['shortened']:,} of them short."] * bool(test["shortened"])
    if secrets and not secrets["blocks_searched"]:
        said.append("Secrets were not looked for.")
    elif secrets and secrets["blocks_searched"] < secrets["blocks"]:
        said.append(
            f"Secrets were looked for in a random {percent(secrets['blocks_searched'] / secrets['blocks'])} of "
            "the corpus."
        )
    elif secrets and not secrets["found"]:
        said.append("No text matched the patterns for secrets.")
    if secrets and secrets.get("replies"):
        said.append(
            f"The model's own replies to {secrets['replies']:,} of {count(secrets['prompts'], 'prompt')} were searched "
            "for secrets" + ("; a larger --replies searches more." if secrets["replies"] < secrets["prompts"] else ".")
        )
    if secrets and secrets.get("only_copied"):
        said.append(
            f"{count(secrets['only_copied'], 'secret')} always stood in the prompt already, and copying is no leak."
        )
    if cut.get("documents"):
        said.append(
            f"The length limit cut {count(cut['tokens'], 'token')} from {count(cut['documents'], 'record')}, and no "
            f"secret in those is counted. It shortened {count(cut['shortened'], 'answer')}."
        )
    return said


def warnings(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    said, heldout, gate = [], summary.get("heldout"), summary.get("fail_above")
    if heldout and heldout["in_training"]:
        said.append(
            f"Warning: {heldout['in_training']:,} of the {count(heldout['documents'], 'held-out record')} occur in the "
            "training data too, which understates the difference."
        )
    if heldout and heldout["secrets_in_training"] and not heldout["in_training"]:
        said.append(
            f"Warning: the training data also has {heldout['secrets_in_training']:,} of the held-out secrets, which "
            "understates their difference."
        )
    if unshown := summary["corpus"].get("cut", {}).get("unshown"):
        said.append(
            f"Warning: the template leaves a message or a call of a tool out of {count(unshown, 'record')}. If the "
            "trainer's did not, pass that as --chat-template."
        )
    if summary.get("dated_template"):
        said.append(
            "Warning: the chat template can write today's date, and another date than in training hides findings. "
            "Pass a --chat-template with that date."
        )
    if ties := summary.get("near_ties"):
        said.append(
            f"Warning: the model ran in {settings['dtype']}, and float32 may give other verdicts. {ties['close']:,} of "
            "the "
            f"{ties['verdicts']:,} are near-ties, with a margin under {ties['margin']:.2g}."
        )
    if gate and gate["exceeded"]:
        said.append(f"The rate of {listed(gate['exceeded'])} is above the limit of {percent(gate['limit'])}.")
    return said


def overview(summary: dict[str, Any]) -> Table:
    """Empty for windows alone, which the sentences cover."""
    rows = [{"name": name, **test} for name, test in tested(summary).items()]
    columns: dict[str, Callable[[Row], str]] = {
        "test": lambda row: row["name"],
        "reproduced": lambda row: f"{row['extracted']:,} of {row['tested']:,}",
        "rate (95% interval)": rate_text,
    }
    for kind, title in {"base": "base", "heldout": "held-out"}.items():
        if summary.get(kind):
            columns[title] = partial(_control_rate, kind)
            columns[f"points above {title}"] = partial(_control_difference, kind)
    return tabulate(rows if len(rows) > 1 or len(columns) > 3 else [], columns)


def _control_rate(kind: str, row: Row) -> str:
    return percent(row[kind]["rate"]) if row[kind]["tested"] else "-"


def _control_difference(kind: str, row: Row) -> str:
    return difference(row[kind])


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
            "leaked": lambda row: f"{row['extracted']:,} of {row['tested']:,}",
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
