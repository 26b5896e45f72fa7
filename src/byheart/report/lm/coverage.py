"""What an audit read and tested, and what it left out, one fact a sentence."""

from byheart.errors import field_name
from byheart.report.document import Row
from byheart.report.formatting import count, listed, percent
from byheart.runs.summaries.audit import AuditSummary, TestRate, TestRecord, rates_of

_FORMATS = {"text": "plain text", "memory": "Python objects", "parquet": "Parquet", "arrow": "Arrow"}
_FORMATS |= {"megatron": "Megatron tokens", "llm.c": "llm.c tokens", "datatrove": "datatrove tokens"}
_FORMATS |= {"dolma": "Dolma tokens", "numpy": "NumPy tokens", "bare": "bare tokens"}

_REASONS = {
    "empty": "without a token",
    "no_prompt": "with no text before them",
    "untrained": "outside the loss mask, so not trained on",
    "past_limit": "past the length limit, so not trained on",
    "not_sampled": "not drawn in the sample",
}


def coverage(summary: AuditSummary, settings: Row, redact: bool) -> list[str]:
    said = corpus_notes(summary["corpus"], redact)
    if summary["rendering"]:
        said.append(summary["rendering"]["description"])
    said += summary["migration_notes"] + summary["model_notes"] + _skipped_tests(summary["tests"])
    ran = {name for name, test in summary["tests"].items() if test["skip_reason"] is None}
    if "windows" in ran:
        said += _windows(summary, settings)
    for name, rate in rates_of(summary).items():
        said += _left_out(name, summary["tests"][name]["unit"], rate)
    if "secrets" in ran:
        said += _secrets(summary["secrets"])
    if (cut := summary["corpus"]["cut"]).get("documents"):
        said.append(
            f"The length limit cut {count(cut['tokens'], 'token')} from {count(cut['documents'], 'record')}, and no "
            f"PII or credential in those is counted. It shortened {count(cut['shortened'], 'answer')}."
        )
    return said + _heldout(summary["heldout"])


def corpus_notes(corpus: Row, redact: bool = False) -> list[str]:
    """The name of the field that was read is withheld under `redact`, in case a row was taken for the header."""
    read = [_read_as(kind | {"field": None} if redact else kind) for kind in corpus["read_as"][:6]]
    said = [f"Read: {'; '.join(read)}{'; and others' if len(corpus['read_as']) > 6 else ''}."]
    if unused := corpus["unused_fields"]:
        names = [f"{field_name(name)} (in {count(sources, 'source')})" for name, sources in unused.items()]
        said.append(f"Text fields that were neither tested nor used as a prompt: {listed(names)}.")
    if padded := corpus["cut"].get("padded"):
        said.append(f"Padding was left out of {count(padded, 'row')}.")
    if corpus["skipped_files"]:
        kinds = [f"{number:,} {reason}" for reason, number in corpus["skipped_files"].items()]
        names = corpus["skipped_names"][:3]
        more = ", ..." if sum(corpus["skipped_files"].values()) > len(names) else ""
        said.append(f"Files and folders not read: {listed(kinds)} ({', '.join(names)}{more}).")
    return said + [f"In {count(number, 'source')}, {note}." for note, number in corpus["notes"].items()]


def _read_as(kind: Row) -> str:
    name = _FORMATS.get(kind["format"], kind["format"].upper())
    what = name if kind["format"] == "memory" else f"{count(kind['sources'], 'file')} of {name}"
    return f"field {field_name(kind['field'])} in {what}" if kind["field"] else what


def _windows(summary: AuditSummary, settings: Row) -> list[str]:
    windows, documents, tokens = summary["windows"], summary["documents"], summary["tokens"]
    reasons = {
        "empty": "null or empty",
        "untrained": "not trained on",
        "too_short": f"shorter than one window ({settings['prompt_tokens'] + settings['continuation_tokens']} tokens)",
        "not_sampled": "not drawn in the sample",
    }
    said = []
    if windows["tested"]:
        which = "The windows"
        if windows["tested"] < windows["possible"]:
            which = f"A random {windows['tested']:,} of {count(windows['possible'], 'window')}"
        said.append(
            f"{which} cover {percent(tokens['tested'] / tokens['total'])} of {count(tokens['total'], 'token')}, in "
            f"{documents['tested']:,} of {count(documents['total'], 'document')}."
        )
    if skipped := [f"{documents[key]:,} {reason}" for key, reason in reasons.items() if documents[key]]:
        said.append(f"Documents without a window: {listed(skipped)}.")
    return said


def _skipped_tests(tests: dict[str, TestRecord]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, test in tests.items():
        if test["skip_reason"] is not None:
            by_reason.setdefault(test["skip_reason"], []).append(name)
    skipped = [f"{listed(names)} ({reason})" for reason, names in by_reason.items()]
    return [f"Tests not run: {'; '.join(skipped)}."] if skipped else []


def _left_out(name: str, unit: str, result: TestRate) -> list[str]:
    """The rate of secrets counts distinct values, but they are found and skipped place by place."""
    said, nouns = [], (f"place with a {unit}", f"places with a {unit}") if name == "secrets" else (unit, None)
    if skipped := [f"{number:,} {_REASONS.get(why, why)}" for why, number in result.get("skipped", {}).items()]:
        said.append(f"Not tested, of {count(result['found'], *nouns)}: {listed(skipped)}.")
    if shortened := result.get("shortened"):
        said.append(f"The model's context cut {count(shortened, *nouns)} short.")
    if copied := result.get("only_copied"):
        said.append(f"{count(copied, unit)} stood in the prompt already, and copying is no leak.")
    return said


def _secrets(secrets: TestRate) -> list[str]:
    said = []
    if secrets["blocks_searched"] < secrets["blocks"]:
        share = percent(secrets["blocks_searched"] / secrets["blocks"])
        said.append(f"PII and credentials were looked for in a random {share} of the corpus.")
    elif not secrets["found"]:
        said.append("No text matched the patterns for PII and credentials.")
    if 0 < secrets["replies"] < secrets["prompts"]:
        said.append(
            f"Generated replies to {secrets['replies']:,} of {count(secrets['prompts'], 'prompt')} were searched "
            "for PII and credentials; a larger --replies searches more."
        )
    return said


def _heldout(heldout: Row | None) -> list[str]:
    if heldout and heldout["in_training"]:
        effect = "and were left out of the control" if heldout["left_out"] else "which understates the difference"
        return [
            f"{heldout['in_training']:,} of the {count(heldout['documents'], 'held-out record')} occur in the training "
            f"data too, {effect}."
        ]
    return []
