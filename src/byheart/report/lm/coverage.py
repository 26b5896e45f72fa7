"""What an audit read and tested, and what it left out, one fact a sentence."""

import re
from typing import Any

from byheart.errors import field_name
from byheart.report.formatting import count, listed, percent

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


def coverage(summary: dict[str, Any], settings: dict[str, Any], redact: bool) -> list[str]:
    said = corpus_notes(summary["corpus"], redact)
    if rendering := summary.get("rendering"):
        said.append(rendering["description"])
    if "rendering" not in summary:
        said.append("This audit is by byheart 0.1, which could leave fields out in silence. Repeat it to be sure.")
    said += summary.get("model_notes", [])
    said += _windows(summary, settings)
    said += _targets(summary["answers"], "answer", "answers")
    said += _targets(summary["secrets"], "place with a secret", "places with a secret")
    said += _search(summary["secrets"])
    for name, noun in {"answers": "answer", "secrets": "secret"}.items():
        if copied := summary[name].get("only_copied"):
            said.append(f"{count(copied, noun)} stood in the prompt already, and copying is no leak.")
    if (cut := summary["corpus"]["cut"]).get("documents"):
        said.append(
            f"The length limit cut {count(cut['tokens'], 'token')} from {count(cut['documents'], 'record')}, and no "
            f"secret in those is counted. It shortened {count(cut['shortened'], 'answer')}."
        )
    return said + _heldout(summary["heldout"])


def corpus_notes(corpus: dict[str, Any], redact: bool = False) -> list[str]:
    """The name of the field that was read is withheld under `redact`, in case a row was taken for the header."""
    read = [_read_as(kind | {"field": None} if redact else kind) for kind in corpus["read_as"][:6]]
    said = [f"Read: {'; '.join(read)}{'; and others' if len(corpus['read_as']) > 6 else ''}."]
    if unused := corpus.get("unused_fields"):
        names = [f"{field_name(name)} (in {count(sources, 'source')})" for name, sources in unused.items()]
        said.append(f"Text fields that were neither tested nor used as a prompt: {listed(names)}.")
    if padded := corpus["cut"].get("padded"):
        said.append(f"Padding was left out of {count(padded, 'row')}.")
    if corpus["skipped_files"]:
        kinds = [f"{number:,} {reason}" for reason, number in corpus["skipped_files"].items()]
        names = corpus["skipped_names"][:3]
        more = ", ..." if sum(corpus["skipped_files"].values()) > len(names) else ""
        said.append(f"Files and folders not read: {listed(kinds)} ({', '.join(names)}{more}).")
    for note, number in corpus["notes"].items():
        shown = re.sub(r"field .*, which", "another field, which", note) if redact else note  # in runs of version 1
        said.append(f"In {count(number, 'source')}, {shown}.")
    return said


def _read_as(kind: dict[str, Any]) -> str:
    name = _FORMATS.get(kind["format"], kind["format"].upper())
    what = name if kind["format"] == "memory" else f"{count(kind['sources'], 'file')} of {name}"
    return f"field {field_name(kind['field'])} in {what}" if kind["field"] else what


def _windows(summary: dict[str, Any], settings: dict[str, Any]) -> list[str]:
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


def _targets(test: dict[str, Any], noun: str, plural: str) -> list[str]:
    said = []
    if skipped := [f"{number:,} {_REASONS[reason]}" for reason, number in test["skipped"].items()]:
        said.append(f"Not tested, of {count(test['found'], noun, plural)}: {listed(skipped)}.")
    if test["shortened"]:
        said.append(f"The model's context cut {count(test['shortened'], noun, plural)} short.")
    return said


def _search(secrets: dict[str, Any]) -> list[str]:
    said = []
    if not secrets["blocks_searched"]:
        said.append("Secrets were not looked for.")
    elif secrets["blocks_searched"] < secrets["blocks"]:
        share = percent(secrets["blocks_searched"] / secrets["blocks"])
        said.append(f"Secrets were looked for in a random {share} of the corpus.")
    elif not secrets["found"]:
        said.append("No text matched the patterns for secrets.")
    if 0 < secrets["replies"] < secrets["prompts"]:
        said.append(
            f"The model's own replies to {secrets['replies']:,} of {count(secrets['prompts'], 'prompt')} were searched "
            "for secrets; a larger --replies searches more."
        )
    return said


def _heldout(heldout: dict[str, Any] | None) -> list[str]:
    if heldout and heldout["in_training"]:
        effect = (
            "which understates the difference" if heldout.get("copies_kept") else "and were left out of the control"
        )
        return [
            f"{heldout['in_training']:,} of the {count(heldout['documents'], 'held-out record')} occur in the training "
            f"data too, {effect}."
        ]
    return []
