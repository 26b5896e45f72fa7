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

from byheart.errors import InputError
from byheart.lm.taxonomy import CATEGORIES
from byheart.runs.folder import Work, begin, check_folder, locked
from byheart.runs.run import Run, table_path
from byheart.runs.tables import finish, read_pieces
from byheart.stats import GroupedRate, paired_interval

Array = NDArray[Any]

_WINDOW = ["prompt_tokens", "continuation_tokens"]


def run_compare(runs: list[Run], out: Path, labels: Sequence[str] | None) -> Run:
    if len(runs) < 2:
        raise InputError("A comparison needs at least two audits. Give their folders, in order of size or time.")
    names = _labels(runs, labels)
    check_folder(out, "compare", {})
    for run in runs[1:]:
        _check_alike(runs[0], run)
    documents, offsets, categories = _columns(runs[0], "document", "offset", "category")
    verdicts = []
    for run in runs:
        *place, extracted = _columns(run, "document", "offset", "extracted")
        if not all(map(np.array_equal, place, (documents, offsets))):
            raise InputError(
                f"{runs[0].path} and {run.path} tested different windows. Audit both with the same --stride, "
                "--sample and --seed."
            )
        verdicts.append(extracted)
    groups = {"all": np.ones(len(documents), bool)} | {name: categories == at for at, name in enumerate(CATEGORIES)}
    pairs = [*pairwise(range(len(runs))), *[(0, len(runs) - 1)] * (len(runs) > 2)]
    counts = [
        {"run": name, "category": category, **_count(extracted, rows, documents)}
        for name, extracted in zip(names, verdicts, strict=True)
        for category, rows in groups.items()
    ]
    changes = [
        {
            "before": names[a],
            "after": names[b],
            "category": category,
            **_change(verdicts[a][rows], verdicts[b][rows], documents[rows]),
        }
        for a, b in pairs
        for category, rows in groups.items()
    ]
    ever = np.any(verdicts, 0)
    windows = {"document": documents[ever], "offset": offsets[ever], "category": np.array(CATEGORIES)[categories[ever]]}
    windows["extracted"] = pa.FixedSizeListArray.from_arrays(
        np.stack([each[ever] for each in verdicts], 1).ravel(), len(runs)
    )
    summary = {
        "runs": [
            {"run": name, "model": run.summary["model"], "path": str(run.path)}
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
        begin(out, Work("compare", settings, {"audits": hashlib.sha256(manifests.encode()).hexdigest()}, {}))
        finish(
            out,
            summary,
            {
                "counts": pa.Table.from_pylist(counts),
                "changes": pa.Table.from_pylist(changes),
                "windows": pa.table(windows),
            },
        )
    return Run.open(out)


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
    read_alike = all(ours["settings"][name] == theirs["settings"][name] for name in ("field", "format", "encoding"))
    if not (read_alike and ours["fingerprints"]["corpus"] == theirs["fingerprints"]["corpus"]) and not _same_tokens(
        first, other
    ):
        raise InputError(
            f"{both} are of different corpora, so their windows differ. Audit every model against the same one."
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
        for name in ("tokens.bin", "ends.bin"):
            if not (path := run.path / "corpus" / name).exists():
                return False
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        digests.add(digest.digest())
    return len(digests) == 1


def _columns(run: Run, *names: str) -> list[Array]:
    """Whole columns of the spans table, with categories as their numbers."""

    def plain(piece: pa.Table, name: str) -> Array:
        return (
            pc.index_in(piece[name], pa.array(CATEGORIES)).cast("int8") if name == "category" else piece[name]
        ).to_numpy()

    pieces = [[plain(piece, name) for name in names] for piece in read_pieces(table_path(run, "spans"), list(names))]
    return [np.concatenate(each) for each in zip(*pieces, strict=True)]


def _count(extracted: Array, rows: Array, documents: Array) -> dict[str, Any]:
    rate = GroupedRate()
    rate.add(documents[rows], extracted[rows])
    found: dict[str, Any] = {"extracted" if name == "hits" else name: value for name, value in rate.result().items()}
    return found | {"share": found["extracted"] / int(extracted.sum()) if extracted.any() else None}


def _change(before: Array, after: Array, documents: Array) -> dict[str, Any]:
    counts = {"gained": after & ~before, "kept": after & before, "forgotten": before & ~after}
    estimate = paired_interval(after, before, documents) if len(before) else (None, None, None)
    return {name: int(each.sum()) for name, each in counts.items()} | dict(
        zip(["change", "low", "high"], estimate, strict=True)
    )
