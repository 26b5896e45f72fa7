"""`byheart compare`: audits of several models or checkpoints, lined up item by item."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byheart.data.records import Reading
from byheart.data.tokens.mapped_array import Array, chunks_of
from byheart.data.tokens.store import StoredCorpus
from byheart.errors import InputError, RunMismatchError
from byheart.lm.audit_tests.common import rates
from byheart.lm.commands import alignment
from byheart.lm.commands.finding_changes import compare_findings
from byheart.lm.taxonomy import CATEGORIES
from byheart.runs.folder import Work, begin, check_folder, locked, record
from byheart.runs.run import SUMMARY, Run, read_manifest
from byheart.runs.tables import finish
from byheart.stats import GroupedRate, PairedRates

_WINDOW = ["prompt_tokens", "continuation_tokens"]
_COUNTS = pa.schema(
    [
        *((name, pa.string()) for name in ("run", "test", "category")),
        *((name, pa.int64()) for name in ("tested", "extracted")),
        *((name, pa.float64()) for name in ("rate", "low", "high", "share")),
    ]
)
_CHANGES = pa.schema(
    [
        *((name, pa.string()) for name in ("before", "after", "test", "category")),
        *((name, pa.int64()) for name in ("gained", "kept", "forgotten")),
        *((name, pa.float64()) for name in ("change", "low", "high")),
    ]
)


def run_compare(runs: list[Run], out: Path, labels: Sequence[str] | None, replace: bool = False) -> Run:
    """With `replace`, a comparison of other audits in `out` gives way to this one."""
    if len(runs) < 2:
        raise InputError("A comparison needs at least two audits. Give their folders, in order of size or time.")
    names = _labels(runs, labels)
    check_folder(out, "compare", {})
    alike = [_check_alike(runs[0], run) for run in runs[1:]]
    same_tokens = all(alike)
    drawn, prompts = alignment.drawn_by_common_prompts(runs, same_tokens)
    counts, changes, tables, left_out = list[dict[str, Any]](), list[dict[str, Any]](), {}, {}
    for test in ("answers", "windows", "secrets"):
        if not (most := max(run.summary[test]["tested"] for run in runs)):
            continue
        lined = alignment.line_up(test, runs, same_tokens, drawn)
        left_out[test] = lined.left_out if lined else most
        if lined is None:
            continue
        tables[test] = _ever(lined)
        for category in ("all", *CATEGORIES):
            rows = slice(None) if category == "all" else lined.categories == CATEGORIES.index(category)
            counts += _counts(lined, rows, names, test=test, category=category)
            changes += _changes(lined, rows, names, test=test, category=category)
    if not tables and not any(all(name in run.summary["tables"] for run in runs) for name in ("scan", "replies")):
        raise InputError(
            "The audits tested no window, answer or secret in common, and not all ran the scan, so there is nothing "
            "to compare. Audit each with the same --tests, or read its own report."
        )
    findings, by_change = compare_findings(runs[0], runs[-1], (names[0], names[-1]), alike[-1])
    labeled = dict(zip(names, runs, strict=True))
    described = [
        {"run": name, "model": run.summary["model"], "path": str(run.path), "dtype": run.manifest["settings"]["dtype"]}
        for name, run in labeled.items()
    ]
    summary = {
        "runs": described,
        "corpus": runs[0].summary["corpus"]["name"],
        "possible": runs[0].summary["windows"].get("possible", 0),
        "doubts": {name: run.summary["doubts"] for name, run in labeled.items() if run.summary["doubts"]},
        "same_tokens": same_tokens,
        "left_out": {test: number for test, number in left_out.items() if number},
        "prompts": prompts,
        "findings": by_change,
        "counts": counts,
        "changes": changes,
    }
    audits = json.dumps([run.manifest["fingerprints"] for run in runs], sort_keys=True)
    settings = {name: runs[0].manifest["settings"][name] for name in (*_WINDOW, "recitation_duplicates")}
    with locked(out):
        if replace:
            (out / SUMMARY).unlink(missing_ok=True)
        work = Work("compare", settings, {"audits": hashlib.sha256(audits.encode()).hexdigest()}, {})
        begin(out, work)
        lacks_hash = not (read_manifest(out) or {})["fingerprints"]  # then only the models' names tell whose it is
        if lacks_hash and (out / SUMMARY).exists() and _models(Run.open(out).summary) != _models(summary):
            raise RunMismatchError(f"{out} holds a comparison of other models. Choose another --out.")
        record(out, work)
        totals = {"counts": pa.Table.from_pylist(counts, _COUNTS), "changes": pa.Table.from_pylist(changes, _CHANGES)}
        finish(out, summary, totals | tables | {"findings": findings})
    return Run.open(out)


def _models(summary: dict[str, Any]) -> list[str]:
    return [each["model"] for each in summary["runs"]]


def _ever(lined: alignment.LinedUp) -> pa.Table:
    """The items that any audit gave away."""
    ever = np.any(lined.extracted, 0)
    table = {name: each[ever] for name, each in lined.places.items()}
    extracted = np.stack([each[ever] for each in lined.extracted], 1)
    table["category"] = np.array(CATEGORIES)[lined.categories[ever]]
    return pa.table(table | {"extracted": pa.FixedSizeListArray.from_arrays(extracted.ravel(), extracted.shape[1])})


def _labels(runs: list[Run], given: Sequence[str] | None) -> list[str]:
    options = [list(given)] if given else [[run.path.resolve().name for run in runs], [str(run.path) for run in runs]]
    for labels in options:
        if len(labels) == len(set(labels)) == len(runs):
            return labels
    raise InputError(f"The {len(runs)} runs need {len(runs)} different names. Give each run once, or pass --labels.")


def _check_alike(first: Run, other: Run) -> bool:
    """Whether the two have the same tokens. They may also be of the same records, rendered in two ways."""
    both, (ours, theirs) = f"{first.path} and {other.path}", (run.manifest for run in (first, other))
    if ours["fingerprints"]["tokenizer"] != theirs["fingerprints"]["tokenizer"]:
        raise InputError(f"{both} used different tokenizers, so their windows differ. Compare models that share one.")

    def agree(*names: str) -> bool:
        parts = ("settings", "fingerprints")
        return all(ours[part].get(name) == theirs[part].get(name) for part in parts for name in names)

    def same_total(name: str) -> bool:
        return first.summary[name]["total"] == other.summary[name]["total"]

    same_records = agree(*Reading.__dataclass_fields__, "way_of_reading", "corpus") and same_total("documents")
    rendered_alike = agree("chat_template", "max_length") and first.summary["rendering"] == other.summary["rendering"]
    same_tokens = same_total("tokens") and ((same_records and rendered_alike) or _same_tokens(first, other))
    if not same_records and not same_tokens:
        raise InputError(
            f"{both} are of different corpora, or read them differently. Audit every model against the same one: "
            "after records were removed, against the original."
        )
    for name in _WINDOW:
        if ours["settings"][name] != theirs["settings"][name]:
            raise InputError(
                f"{both} tested different windows: {name} is {ours['settings'][name]} and {theirs['settings'][name]}. "
                "Audit both with the same settings."
            )
    return same_tokens


def _same_tokens(*runs: Run) -> bool:
    """The same text may come in two files, or under two ways of naming its field."""
    if not all((run.path / "corpus").exists() for run in runs):
        return False
    ours, theirs = (StoredCorpus(run.path / "corpus") for run in runs)
    chunks = ((chunk, theirs.tokens[first : first + len(chunk)]) for first, chunk in chunks_of(ours.tokens))
    return np.array_equal(ours.ends, theirs.ends) and all(np.array_equal(*pair) for pair in chunks)


def _counts(lined: alignment.LinedUp, rows: Array | slice, names: list[str], **cell: str) -> Iterator[dict[str, Any]]:
    """Each audit's rate among these `rows`, and their share of all that it gave away."""
    for name, extracted in zip(names, lined.extracted, strict=True):
        rate = GroupedRate()
        rate.add(lined.groups[rows], extracted[rows])
        found = rates.named(rate)
        share = found["extracted"] / int(extracted.sum()) if extracted.any() else None
        yield {"run": name, **cell, **found, "share": share}


def _changes(lined: alignment.LinedUp, rows: Array | slice, names: list[str], **cell: str) -> Iterator[dict[str, Any]]:
    """From each audit to the next, and from the first to the last."""
    for a, b in dict.fromkeys([*pairwise(range(len(names))), (0, len(names) - 1)]):
        before, after, paired = lined.extracted[a][rows], lined.extracted[b][rows], PairedRates()
        paired.add_pairs(lined.groups[rows], after, before)
        moved = {"gained": after & ~before, "kept": after & before, "forgotten": before & ~after}
        counts = {name: int(each.sum()) for name, each in moved.items()}
        change, low, high = paired.difference()
        yield {"before": names[a], "after": names[b], **cell, **counts, "change": change, "low": low, "high": high}
