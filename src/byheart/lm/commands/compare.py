"""`byheart compare`: audits of several models or checkpoints, lined up item by item."""

import hashlib
import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byheart.data.records import Reading
from byheart.data.tokens.mapped_array import chunks_of
from byheart.data.tokens.store import StoredCorpus
from byheart.errors import InputError, RunMismatchError
from byheart.lm.audit_tests import rates
from byheart.lm.commands import alignment
from byheart.lm.taxonomy import CATEGORIES
from byheart.runs.folder import Work, begin, check_folder, locked, record
from byheart.runs.run import SUMMARY, Run, read_manifest
from byheart.runs.tables import finish
from byheart.stats import GroupedRate, PairedRates

Array = NDArray[Any]

_WINDOW = ["prompt_tokens", "continuation_tokens"]


def run_compare(runs: list[Run], out: Path, labels: Sequence[str] | None, replace: bool = False) -> Run:
    """With `replace`, a comparison of other audits in `out` gives way to this one."""
    if len(runs) < 2:
        raise InputError("A comparison needs at least two audits. Give their folders, in order of size or time.")
    names = _labels(runs, labels)
    check_folder(out, "compare", {})
    alike = [_check_alike(runs[0], run) for run in runs[1:]]
    same_tokens = all(alike)
    drawn, prompts = alignment.drawn_by_common_prompts(runs, same_tokens)
    ways = {
        "answers": lambda: alignment.line_up_answers(runs, same_tokens),
        "windows": lambda: alignment.line_up_windows(runs, same_tokens),
        "secrets": lambda: alignment.line_up_secrets(runs, drawn),
    }
    counts, changes, tables, left_out = [], [], {}, {}
    pairs = list(pairwise(range(len(runs))))
    if len(runs) > 2:
        pairs.append((0, len(runs) - 1))
    for test, line_up in ways.items():
        if not (most := max(run.summary[test]["tested"] for run in runs)):
            continue
        lined = line_up()
        left_out[test] = lined.left_out if lined else most
        if lined is None:
            continue
        groups, categories, extracted, tables[test] = lined.groups, lined.categories, lined.extracted, _ever(lined)
        for category, rows in (
            {"all": np.ones(len(groups), bool)} | {name: categories == at for at, name in enumerate(CATEGORIES)}
        ).items():
            cell = {"test": test, "category": category}
            counts += [
                {"run": name, **cell, **_count(each, rows, groups)} for name, each in zip(names, extracted, strict=True)
            ]
            changes += [
                {
                    "before": names[a],
                    "after": names[b],
                    **cell,
                    **_change(extracted[a][rows], extracted[b][rows], groups[rows]),
                }
                for a, b in pairs
            ]
    if not tables:
        raise InputError(
            "The audits tested no window, answer or secret in common, so there is nothing to compare. Read each "
            "audit's own report."
        )
    summary = {
        "runs": [
            {
                "run": name,
                "model": run.summary["model"],
                "path": str(run.path),
                "dtype": run.manifest["settings"]["dtype"],
            }
            for name, run in zip(names, runs, strict=True)
        ],
        "corpus": runs[0].summary["corpus"]["name"],
        "possible": runs[0].summary["windows"].get("possible", 0),
        "doubts": {name: run.summary["doubts"] for name, run in zip(names, runs, strict=True) if run.summary["doubts"]},
        "same_tokens": same_tokens,
        "left_out": {test: number for test, number in left_out.items() if number},
        "prompts": prompts,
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
        unvouched = not (read_manifest(out) or {})["fingerprints"]  # then only the models' names tell whose it is
        if unvouched and (out / SUMMARY).exists() and _models(Run.open(out).summary) != _models(summary):
            raise RunMismatchError(f"{out} holds a comparison of other models. Choose another --out.")
        record(out, work)
        finish(
            out,
            summary,
            {
                "counts": pa.Table.from_pylist(counts),
                "changes": pa.Table.from_pylist(changes),
                **tables,
            },
        )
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

    documents, tokens, renderings = zip(
        *((s["documents"]["total"], s["tokens"]["total"], s["rendering"]) for s in (first.summary, other.summary)),
        strict=True,
    )
    same_records = agree(*Reading.__dataclass_fields__, "way_of_reading", "corpus") and documents[0] == documents[1]
    rendered_alike = agree("chat_template", "max_length") and renderings[0] == renderings[1]
    same_tokens = tokens[0] == tokens[1] and ((same_records and rendered_alike) or _same_tokens(first, other))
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
    digests = set()
    for run in runs:
        digest = hashlib.sha256()
        if not (run.path / "corpus").exists():
            return False
        corpus = StoredCorpus(run.path / "corpus")
        for _, chunk in (*chunks_of(corpus.ends), *chunks_of(corpus.tokens)):
            digest.update(chunk.astype("<i8").data)
        digests.add(digest.digest())
    return len(digests) == 1


def _count(extracted: Array, rows: Array, documents: Array) -> dict[str, Any]:
    rate = GroupedRate()
    rate.add(documents[rows], extracted[rows])
    found = rates.named(rate)
    return found | {"share": found["extracted"] / int(extracted.sum()) if extracted.any() else None}


def _change(before: Array, after: Array, documents: Array) -> dict[str, Any]:
    counts = {"gained": after & ~before, "kept": after & before, "forgotten": before & ~after}
    paired = PairedRates()
    paired.add_pairs(documents, after, before)
    return {name: int(each.sum()) for name, each in counts.items()} | dict(
        zip(["change", "low", "high"], paired.difference(), strict=True)
    )
