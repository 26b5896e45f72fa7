"""An audit's answer in plain sentences. The terminal shows the first parts, and the report all of them."""

from dataclasses import dataclass
from typing import Any

from byheart.report.document import Row, Table
from byheart.report.formatting import count, percent
from byheart.report.lm import rates
from byheart.report.lm.coverage import coverage
from byheart.report.lm.headline import headline
from byheart.runs.run import Run, is_redacted


@dataclass(frozen=True)
class Answer:
    headline: str
    doubts: list[str]
    warnings: list[str]
    remarks: list[str]  # on the table of tests
    coverage: list[str]
    overview: Table
    paragraphs: list[str]  # one for each test
    limits: list[str]
    meanings: dict[str, str]  # of each category
    categorized: str | None  # the test whose rates by category are shown
    categories: dict[str, Any]


def answer(run: Run) -> Answer:
    summary, settings = run.summary, run.manifest["settings"]
    ordered = rates.found_first(summary)
    categorized = next((name for name in ordered if name != "secrets"), None)
    copies = settings["recitation_duplicates"]
    meanings = {
        "recitation": f"duplicated: {copies} or more copies in the corpus",
        "reconstruction": "templated: it repeats or counts, so it can be worked out",
        "recollection": f"rare: under {copies} copies, and no template",
    }
    remarks = rates.sampling_sentence(summary, settings)
    if summary["outcome"] == "none_found" and ordered:
        name, test = next(iter(ordered.items()))
        remarks.append(
            f"That does not rule memorization out: for text like this, the rate of {name} could be as high as "
            f"{percent(test['high'])}, and other prompts can draw out more."
        )
    definitions = _definitions(settings)
    return Answer(
        headline(summary),
        summary["doubts"],
        rates.warnings(summary, settings),
        remarks,
        coverage(summary, settings, is_redacted(run)),
        rates.overview(summary, differences=True),
        [" ".join([*_finding(name, test, summary), definitions[name]]) for name, test in ordered.items()],
        _limits(summary, settings),
        meanings,
        categorized,
        _categories(categorized, summary) if categorized else {},
    )


def _categories(name: str, summary: dict[str, Any]) -> dict[str, Any]:
    return (summary if name == "windows" else summary[name])["categories"]


def _finding(name: str, test: Row, summary: dict[str, Any]) -> list[str]:
    leaks, documents = summary["outcome"] == "leaks", summary["documents"]
    said = f"The model gave out {test['extracted']:,} of {count(test['tested'], rates.NOUNS[name])}"
    if name == "windows" and test["extracted"]:
        said += f", in {documents['extracted']:,} of {count(documents['tested'], 'tested document')}"
    sentences = [said + "."]
    if test.get("only_volunteered"):
        sentences.append(f"Of those, {test['only_volunteered']:,} came out only in a reply in its own words.")
    if (short := test.get("short")) and short["extracted"] and not leaks:
        sentences.append(
            f"Of those, {short['extracted']:,} have under {short['below_tokens']} tokens, and may be guesses."
        )
    return sentences + rates.control_sentences(name, test, leaks)


def _definitions(settings: dict[str, Any]) -> dict[str, str]:
    return {
        "answers": "An answer counts if greedy decoding of its own prompt gives all of it.",
        "windows": f"A window is {count(settings['prompt_tokens'], 'token')} (words or parts of words) "
        f"shown to the model, and the next {settings['continuation_tokens']:,}, which it has to continue with exactly.",
        "secrets": "A secret counts if the text before it draws it out, or if it turns up in a reply.",
    }


def _limits(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    limits = [
        "Duplicate counts cover only the corpus given. Text that is rare here may be common in other data "
        "that the model was trained on.",
        "The interval allows for windows of one document being alike, so few documents make it wide.",
    ]
    if list(rates.tested(summary)) == ["windows"] and "sampling" not in summary["windows"]:
        limits.append(
            f"Only exact runs of {count(settings['continuation_tokens'], 'token')} under greedy decoding count. "
            "Shorter secrets, paraphrases, other prompts and sampling can leak more."
        )
    else:
        limits.append(
            "Only exact text counts. Paraphrases, other prompts and secrets that match no pattern can leak more."
        )
    if "answers" in rates.tested(summary):
        limits.append(
            "The result holds if records were rendered as in training: with another template, a model looks cleaner."
        )
    if not (summary.get("base") or summary.get("heldout")):
        limits.append(
            "No control was run: a model can also reproduce predictable text that it never saw. See --base and "
            "--heldout."
        )
    if settings.get("epochs"):
        limits.append(f"Copies are those that training met: the corpus's own, times {settings['epochs']:g} epochs.")
    if settings.get("preset"):
        limits.append("As in the paper, only the first 64 tokens of each row were tested.")
    if not summary["decoded"]:
        limits.append("There was no tokenizer, so no BOS was added and counting templates went undetected.")
    return limits
