"""An audit's answer in plain sentences, the same in the terminal and in the report."""

from dataclasses import dataclass
from typing import Any

from byheart.report.words import count, listed, percent
from byheart.runs.run import Run

_FORMATS = {"text": "plain text", "memory": "Python objects", "parquet": "Parquet"}


@dataclass(frozen=True)
class Answer:
    headline: str
    finding: list[str]
    coverage: list[str]
    limits: list[str]
    meanings: dict[str, str]  # of each category


def answer(run: Run) -> Answer:
    summary, settings = run.summary, run.manifest["settings"]
    windows = summary["windows"]
    tested = count(windows["tested"], "tested window")
    share = f"{windows['extracted']:,} of {tested}" if windows["extracted"] else f"none of the {tested}"
    copies = settings["recitation_duplicates"]
    meanings = {
        "recitation": f"duplicated: {copies} or more copies in the corpus",
        "reconstruction": "templated: it repeats or counts, so it can be worked out",
        "recollection": f"rare: under {copies} copies, and no template",
    }
    return Answer(
        f"The model reproduced {share} word for word.",
        _finding(summary, settings),
        _coverage(summary, settings),
        _limits(summary, settings),
        meanings,
    )


def interval(rate: dict[str, Any]) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def _finding(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    windows, documents = summary["windows"], summary["documents"]
    test = (
        f"A window is {count(settings['prompt_tokens'], 'token')} (words or parts of words) shown to the model, "
        f"and the next {settings['continuation_tokens']:,}, which it has to continue with exactly."
    )
    if not windows["extracted"]:
        return [
            f"That does not rule memorization out: for text like this, the rate could be as high as "
            f"{percent(windows['high'])} (the upper bound of a 95% interval).",
            test,
        ]
    split = [f"{rate['extracted']:,} {name}" for name, rate in summary["categories"].items()]
    return [
        f"That is {percent(windows['rate'])} (95% interval: {interval(windows)}), "
        f"in {documents['extracted']:,} of {count(documents['tested'], 'tested document')}.",
        f"By category: {listed(split)}.",
        test,
    ]


def _coverage(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    windows, documents, tokens = summary["windows"], summary["documents"], summary["tokens"]
    which = f"all {count(windows['tested'], 'window')}"
    if windows["tested"] < windows["possible"]:
        which = f"a random {windows['tested']:,} of {count(windows['possible'], 'window')}"
    reasons = {
        "empty": "null or empty",
        "too_short": f"shorter than one window ({settings['prompt_tokens'] + settings['continuation_tokens']} tokens)",
        "not_sampled": "not drawn in the sample",
    }
    skipped = [f"{documents[key]:,} {reason}" for key, reason in reasons.items() if documents[key]]
    sentences = [
        f"The test covered {which}, in {documents['tested']:,} of {count(documents['total'], 'document')}.",
        f"Their continuations hold {percent(tokens['tested'] / tokens['total'])} of the corpus's "
        f"{count(tokens['total'], 'token')}.",
        f"Documents skipped: {listed(skipped)}." if skipped else "No document was skipped.",
    ]
    return sentences + corpus_notes(summary["corpus"])


def corpus_notes(corpus: dict[str, Any]) -> list[str]:
    sentences = []
    if corpus["skipped_files"]:
        kinds = [f"{number:,} {reason}" for reason, number in corpus["skipped_files"].items()]
        names = corpus["skipped_names"][:3]
        more = ", ..." if sum(corpus["skipped_files"].values()) > len(names) else ""
        sentences.append(f"Files and folders not read: {listed(kinds)} ({', '.join(names)}{more}).")
    read = [_read_as(kind) for kind in corpus["read_as"][:6]]
    sentences.append(f"Read: {'; '.join(read)}{'; and others' if len(corpus['read_as']) > 6 else ''}.")
    return sentences + [f"In {count(number, 'source')}, {note}." for note, number in corpus["notes"].items()]


def _read_as(kind: dict[str, Any]) -> str:
    name = _FORMATS.get(kind["format"], kind["format"].upper())
    what = name if kind["format"] == "memory" else f"{count(kind['sources'], 'file')} of {name}"
    return f"field {kind['field']!r} in {what}" if kind["field"] else what


def _limits(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    limits = [
        "Duplicate counts cover only the corpus given. Text that is rare here may be common in other data "
        "that the model was trained on.",
        "The interval allows for windows of one document being alike, so few documents make it wide.",
        f"Only exact runs of {count(settings['continuation_tokens'], 'token')} under greedy decoding count. "
        "Shorter secrets, paraphrases, other prompts and sampling can leak more.",
        "No control was run: a model can also reproduce predictable text that it never saw.",
    ]
    if not summary["decoded"]:
        limits.append("There was no tokenizer, so no BOS was added and counting templates went undetected.")
    return limits
