"""`byheart compare`: audits of several models or checkpoints, lined up window by window."""

import hashlib
import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byheart.data.joined import chunks_of
from byheart.data.records import Reading
from byheart.data.store import StoredCorpus
from byheart.errors import InputError
from byheart.lm import outcomes
from byheart.lm.taxonomy import CATEGORIES
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import SUMMARY, Run, table_path
from byheart.runs.tables import finish, read_pieces
from byheart.stats import GroupedRate, PairedRates

Array = NDArray[Any]

_WINDOW = ["prompt_tokens", "continuation_tokens"]


def run_compare(runs: list[Run], out: Path, labels: Sequence[str] | None, replace: bool = False) -> Run:
    """With `replace`, a comparison of other audits in `out` gives way to this one."""
    if len(runs) < 2:
        raise InputError("A comparison needs at least two audits. Give their folders, in order of size or time.")
    names = _labels(runs, labels)
    check_folder(out, "compare", {})
    for run in runs[1:]:
        _check_alike(runs[0], run)
    counts, changes, tables = [], [], {}
    pairs = [*pairwise(range(len(runs))), *[(0, len(runs) - 1)] * (len(runs) > 2)]
    for test in ("answers", "windows", "secrets"):
        if not any(run.summary.get(test, {}).get("tested") for run in runs):
            continue
        groups, categories, verdicts, tables[test] = _lined_up(runs, test)
        for category, rows in (
            {"all": np.ones(len(groups), bool)} | {name: categories == at for at, name in enumerate(CATEGORIES)}
        ).items():
            cell = {"test": test, "category": category}
            counts += [
                {"run": name, **cell, **_count(each, rows, groups)} for name, each in zip(names, verdicts, strict=True)
            ]
            changes += [
                {
                    "before": names[a],
                    "after": names[b],
                    **cell,
                    **_change(verdicts[a][rows], verdicts[b][rows], groups[rows]),
                }
                for a, b in pairs
            ]
    summary = {
        "runs": [
            {"run": name, "model": run.summary["model"], "path": str(run.path), "dtype": _dtype(run)}
            for name, run in zip(names, runs, strict=True)
        ],
        "corpus": runs[0].summary["corpus"]["name"],
        "possible": runs[0].summary["windows"]["possible"],
        "counts": counts,
        "changes": changes,
    }
    manifests = json.dumps([[run.manifest[part] for part in ("settings", "fingerprints")] for run in runs])
    settings = {name: runs[0].manifest["settings"][name] for name in (*_WINDOW, "recitation_duplicates")}
    with locked(out):
        if replace:
            (out / SUMMARY).unlink(missing_ok=True)
        begin(out, Work("compare", settings, {"audits": hashlib.sha256(manifests.encode()).hexdigest()}, {}))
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


def _dtype(run: Run) -> str:
    return run.manifest["settings"].get("dtype") or "float32"


def _lined_up(runs: list[Run], test: str) -> tuple[Array, Array, list[Array], pa.Table]:
    """The units' groups and categories, each run's verdicts, and a table of the units that any run gave away."""
    place = ["group"] if test == "secrets" else ["document", "offset"]
    first, verdicts = _columns(runs[0], test, *place, "category"), []
    for run in runs:
        *own, extracted = _columns(run, test, *place, "extracted")
        if not all(map(np.array_equal, own, first)):
            flags = "--secrets, --pattern" if test == "secrets" else "--stride"
            raise InputError(
                f"{runs[0].path} and {run.path} tested different {test}. Audit both with the same {flags}, "
                "--train-on, --sample and --seed."
            )
        verdicts.append(extracted)
    ever = np.any(verdicts, 0)
    if test == "secrets":
        kept = outcomes.at_stake(_columns(runs[0], test, "copied")[0], ever)
        first, verdicts, ever = [each[kept] for each in first], [each[kept] for each in verdicts], ever[kept]
    table = {name: each[ever] for name, each in zip(place, first, strict=False)} | {
        "category": np.array(CATEGORIES)[first[-1][ever]]
    }
    table["extracted"] = pa.FixedSizeListArray.from_arrays(
        np.stack([each[ever] for each in verdicts], 1).ravel(), len(runs)
    )
    return _columns(runs[0], test, "group")[0] if test == "answers" else first[0], first[-1], verdicts, pa.table(table)


def _labels(runs: list[Run], given: Sequence[str] | None) -> list[str]:
    options = [list(given)] if given else [[run.path.resolve().name for run in runs], [str(run.path) for run in runs]]
    for labels in options:
        if len(labels) == len(set(labels)) == len(runs):
            return labels
    raise InputError(f"The {len(runs)} runs need {len(runs)} different names. Give each run once, or pass --labels.")


def _check_alike(first: Run, other: Run) -> None:
    both, (ours, theirs) = f"{first.path} and {other.path}", (run.manifest for run in (first, other))
    if ours["fingerprints"]["tokenizer"] != theirs["fingerprints"]["tokenizer"]:
        raise InputError(f"{both} used different tokenizers, so their windows differ. Compare models that share one.")
    reading = [*Reading.__dataclass_fields__, "way_of_reading", "chat_template", "max_length", "corpus"]
    read_alike = all(
        ours[part].get(name) == theirs[part].get(name) for part in ("settings", "fingerprints") for name in reading
    )
    if not read_alike and not _same_tokens(first, other):
        raise InputError(
            f"{both} are of different corpora, or rendered them differently. Audit every model against the same one: "
            "after records were removed, against the original."
        )
    for name in _WINDOW:
        if ours["settings"][name] != theirs["settings"][name]:
            raise InputError(
                f"{both} tested different windows: {name} is {ours['settings'][name]} and {theirs['settings'][name]}. "
                "Audit both with the same settings."
            )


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


def _columns(run: Run, test: str, *names: str) -> list[Array]:
    """Whole columns of a test's units, with categories as their numbers."""
    if not run.summary.get(test, {}).get("tested"):
        return [np.empty(0, np.int64) for _ in names]

    def plain(piece: pa.Table, name: str) -> Array:
        return (
            pc.index_in(piece[name], pa.array(CATEGORIES)).cast("int8") if name == "category" else piece[name]
        ).to_numpy()

    tables = (
        read_pieces(table_path(run, "spans"), list(names))
        if test == "windows"
        else [outcomes.units(test, run.table(test))]
    )
    pieces = [[plain(piece, name) for name in names] for piece in tables]
    return [np.concatenate(each) for each in zip(*pieces, strict=True)]


def _count(extracted: Array, rows: Array, documents: Array) -> dict[str, Any]:
    rate = GroupedRate()
    rate.add(documents[rows], extracted[rows])
    found = outcomes.named(rate)
    return found | {"share": found["extracted"] / int(extracted.sum()) if extracted.any() else None}


def _change(before: Array, after: Array, documents: Array) -> dict[str, Any]:
    counts = {"gained": after & ~before, "kept": after & before, "forgotten": before & ~after}
    paired = PairedRates()
    paired.add_pairs(documents, after, before)
    return {name: int(each.sum()) for name, each in counts.items()} | dict(
        zip(["change", "low", "high"], paired.difference(), strict=True)
    )
