"""An audit's answer in plain sentences, the same in the terminal and in the report."""

import re
from dataclasses import dataclass
from typing import Any

from byheart.report.lm import tests
from byheart.report.story import Table
from byheart.report.words import count, listed, percent
from byheart.runs.run import Run

_FORMATS = {"text": "plain text", "memory": "Python objects", "parquet": "Parquet", "arrow": "Arrow"}
_FORMATS |= {"megatron": "Megatron tokens", "llm.c": "llm.c tokens", "datatrove": "datatrove tokens"}
_FORMATS |= {"dolma": "Dolma tokens", "numpy": "NumPy tokens", "bare": "bare tokens"}


@dataclass(frozen=True)
class Answer:
    headline: str
    warnings: list[str]
    finding: list[str]  # paragraphs
    coverage: list[str]
    limits: list[str]
    meanings: dict[str, str]  # of each category
    overview: Table
    categories: dict[str, Any]  # the rates of the test that leads


def answer(run: Run, redact: bool) -> Answer:
    summary, settings = run.summary, run.manifest["settings"]
    name, lead = next(iter(tests.tested(summary).items()))
    tested = count(lead["tested"], f"tested {tests.NOUNS[name]}")
    share = f"{lead['extracted']:,} of {tested}" if lead["extracted"] else f"none of the {tested}"
    plain, controlled = f"The model reproduced {share} word for word.", tests.controlled_headline(name, lead)
    copies = settings["recitation_duplicates"]
    meanings = {
        "recitation": f"duplicated: {copies} or more copies in the corpus",
        "reconstruction": "templated: it repeats or counts, so it can be worked out",
        "recollection": f"rare: under {copies} copies, and no template",
    }
    finding = [plain] * bool(controlled) + _finding(name, summary) + tests.control_sentences(name, lead, summary)
    paragraphs = [finding, tests.other_tests(summary), tests.sampling_sentence(summary, settings)]
    paragraphs = list(filter(None, paragraphs))
    paragraphs[-1] += _definitions(summary, settings)
    coverage = tests.coverage_sentences(summary) if name != "windows" else []
    coverage += _window_coverage(summary, settings, name == "windows") + tests.coverage_sentences(summary) * (
        name == "windows"
    )
    return Answer(
        controlled or plain,
        tests.warnings(summary, settings),
        [" ".join(each) for each in paragraphs],
        coverage + corpus_notes(summary["corpus"], redact),
        _limits(summary, settings),
        meanings,
        tests.overview(summary),
        _categories(name, summary),
    )


def _categories(name: str, summary: dict[str, Any]) -> dict[str, Any]:
    return (summary if name == "windows" else summary[name])["categories"]


def _finding(name: str, summary: dict[str, Any]) -> list[str]:
    lead, documents = summary[name], summary["documents"]
    if not lead["extracted"]:
        return [
            f"That does not rule memorization out: for text like this, the rate could be as high as "
            f"{percent(lead['high'])} (the upper bound of a 95% interval)."
        ]
    split = [f"{rate['extracted']:,} {category}" for category, rate in _categories(name, summary).items()]
    where = f", in {documents['extracted']:,} of {count(documents['tested'], 'tested document')}" * (name == "windows")
    said = [
        f"That is {percent(lead['rate'])} (95% interval: {tests.interval(lead)}){where}.",
        f"By category: {listed(split)}.",
    ]
    if (short := lead.get("short")) and short["extracted"]:
        said.append(f"Of them, {short['extracted']:,} have under {short['below_tokens']} tokens, and may be guesses.")
    return said


def _definitions(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    definitions = {
        "answers": "An answer counts if greedy decoding of its own prompt gives all of it.",
        "windows": f"A window is {count(settings['prompt_tokens'], 'token')} (words or parts of words) "
        f"shown to the model, and the next {settings['continuation_tokens']:,}, which it has to continue with exactly.",
        "secrets": "A secret counts if the text before it draws it out.",
    }
    return [definitions[name] for name in tests.tested(summary)]


def _window_coverage(summary: dict[str, Any], settings: dict[str, Any], leads: bool) -> list[str]:
    windows, documents, tokens = summary["windows"], summary["documents"], summary["tokens"]
    which = f"all {count(windows['tested'], 'window')}" if windows["tested"] else "no window"
    if windows["tested"] < windows["possible"]:
        which = f"a random {windows['tested']:,} of {count(windows['possible'], 'window')}"
    reasons = {
        "empty": "null or empty",
        "untrained": "not trained on",
        "too_short": f"shorter than one window ({settings['prompt_tokens'] + settings['continuation_tokens']} tokens)",
        "not_sampled": "not drawn in the sample",
    }
    skipped = [f"{documents[key]:,} {reason}" for key, reason in reasons.items() if documents.get(key)]
    covered = f"The test covered {which}, in {documents['tested']:,} of {count(documents['total'], 'document')}."
    held = (
        f"Their continuations hold {percent(tokens['tested'] / tokens['total'])} of the corpus's "
        f"{count(tokens['total'], 'token')}."
    )
    heading = "Documents skipped" if leads else "Documents without a window"
    return [
        covered,
        *[held] * bool(windows["tested"]),
        f"{heading}: {listed(skipped)}." if skipped else "No document was skipped.",
    ]


def corpus_notes(corpus: dict[str, Any], redact: bool = False) -> list[str]:
    """A field's name is withheld under `redact`: in a table without a header it is corpus text."""
    sentences = []
    if corpus["skipped_files"]:
        kinds = [f"{number:,} {reason}" for reason, number in corpus["skipped_files"].items()]
        names = corpus["skipped_names"][:3]
        more = ", ..." if sum(corpus["skipped_files"].values()) > len(names) else ""
        sentences.append(f"Files and folders not read: {listed(kinds)} ({', '.join(names)}{more}).")
    read = [_read_as(kind | {"field": None} if redact else kind) for kind in corpus["read_as"][:6]]
    sentences.append(f"Read: {'; '.join(read)}{'; and others' if len(corpus['read_as']) > 6 else ''}.")
    notes = [
        (re.sub(r"field .*, which", "another field, which", note) if redact else note, number)
        for note, number in corpus["notes"].items()
    ]
    return sentences + [f"In {count(number, 'source')}, {note}." for note, number in notes]


def _read_as(kind: dict[str, Any]) -> str:
    name = _FORMATS.get(kind["format"], kind["format"].upper())
    what = name if kind["format"] == "memory" else f"{count(kind['sources'], 'file')} of {name}"
    return f"field {kind['field']!r} in {what}" if kind["field"] else what


def _limits(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    limits = [
        "Duplicate counts cover only the corpus given. Text that is rare here may be common in other data "
        "that the model was trained on.",
        "The interval allows for windows of one document being alike, so few documents make it wide.",
    ]
    if list(tests.tested(summary)) == ["windows"] and "sampling" not in summary["windows"]:
        limits.append(
            f"Only exact runs of {count(settings['continuation_tokens'], 'token')} under greedy decoding count. "
            "Shorter secrets, paraphrases, other prompts and sampling can leak more."
        )
    else:
        limits.append(
            "Only exact text counts. Paraphrases, other prompts and secrets that match no pattern can leak more."
        )
    if "answers" in tests.tested(summary):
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
