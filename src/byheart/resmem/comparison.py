"""The base model, plain kNN, kNN-LM mixing and ResMem, side by side on rows that none was tuned on."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from byheart import progress
from byheart.errors import InputError
from byheart.resmem.base import Memory, Queries
from byheart.resmem.formulas import Array, Recipe, losses
from byheart.resmem.memory import ResMem
from byheart.resmem.rows import hash_rows
from byheart.stats import GroupedRate, grouped_interval, paired_interval

if TYPE_CHECKING:
    from byheart.resmem.language import ResMemLM

_BATCH_ROWS = 4096
_TIMED_ROWS = 1000
_NEEDS = {"base": [], "knn": ["keys", "labels"], "mixing": ["keys", "labels"]}


class Comparison(NamedTuple):
    methods: list[dict[str, Any]]
    coverage: dict[str, Any]
    predictions: pa.Table


def compare_rows(memory: ResMem, keys: Any, logits: Any, labels: Any) -> Comparison:
    memory._recipe()
    rows = memory._like_stored(keys, logits, labels)
    if not len(rows["labels"]):
        raise InputError("The data has no rows. Give held-out rows to report on.")
    hashes, tuned_on = hash_rows(rows["keys"]), Counter(memory._tuned_on.tolist())
    is_new = np.ones(len(hashes), bool)
    for row, each in enumerate(hashes.tolist()):  # equal rows can be two honest examples, so one takes out only one
        is_new[row], tuned_on[each] = tuned_on[each] <= 0, tuned_on[each] - 1
    kept = np.flatnonzero(is_new)
    if not len(kept):
        raise InputError("No row is left to report: the settings were tuned on these very rows. Give other ones.")
    queries = Queries(rows["keys"], rows["logits"])
    parts = (kept[start : start + _BATCH_ROWS] for start in range(0, len(kept), _BATCH_ROWS))
    batches = ((queries.take(part), {"row": part, "label": rows["labels"][part]}) for part in parts)
    stored = np.isin(hashes[kept], hash_rows(memory._arrays["keys"]))
    coverage = {"unit": "row", "given": len(hashes), "tuned_on": len(hashes) - len(kept), "stored": int(stored.sum())}
    compared = _compare(memory, batches, len(kept), "row", coverage | {"tested": len(kept)})
    if stored.any() and not stored.all():  # a row that finds itself shows recall, so the others are given apart
        new = compared.predictions.filter(~stored)
        compared.coverage["new"] = {name: _figures(new, name, kept[~stored]) for name in ("base", "resmem")}
    return compared


def compare_tokens(memory: "ResMemLM", documents: Sequence[Array]) -> Comparison:
    memory._recipe()
    hashes = hash_rows(documents)
    tuned_on = np.isin(hashes, memory._tuned_on)
    stored = np.isin(hashes, memory._arrays["documents"]) & ~tuned_on
    if (tuned_on | stored).all():
        raise InputError("No document is left to report: all are in the memory or were tuned on. Give held-out ones.")
    texts = memory._texts([each[:0] if out else each for each, out in zip(documents, tuned_on | stored, strict=True)])
    batches = (
        (queries, {"document": batch.documents, "offset": batch.offsets, "label": batch.labels})
        for queries, batch in memory._queries(texts)
    )
    coverage = {"unit": "document", "given": len(hashes), "tuned_on": int(tuned_on.sum()), "stored": int(stored.sum())}
    compared = _compare(memory, batches, len(texts), "document", coverage | {"tokens": len(texts)})
    compared.coverage["tested"] = len(compared.predictions["document"].unique())
    for row in compared.methods:
        row["perplexity"] = None if row["log_loss"] is None else math.exp(min(row["log_loss"], 700))
    return compared


def training_fit(memory: ResMem) -> dict[str, float]:
    """The base model's accuracy on the stored rows, and the mean length of their residuals."""
    logits, labels = torch.from_numpy(memory._arrays["logits"]).float(), torch.from_numpy(memory._arrays["labels"])
    residuals = logits.softmax(1)
    residuals[torch.arange(len(labels)), labels] -= 1
    return {
        "accuracy": float((logits.argmax(1) == labels).double().mean()),
        "residual": float(residuals.norm(dim=1).mean()),
    }


def _compare(
    memory: Memory,
    batches: Iterable[tuple[Queries, dict[str, Array]]],
    total: int,
    group: str,
    coverage: dict[str, Any],
) -> Comparison:
    recipes, pieces, seconds = memory._recipes(), [], dict[str, float]()
    # What tuning did for the base is a temperature, which is the control for a gain in log-loss.
    judged = recipes | {"scaled": recipes["base"], "base": dataclasses.replace(recipes["base"], calibration=1.0)}
    with progress.step("Comparing", total) as advance:
        for queries, columns in batches:
            pieces.append(pa.table(columns | _judge(memory, queries, columns["label"], judged)))
            seconds = seconds or _added_seconds(memory, queries.take(slice(_TIMED_ROWS)), recipes)
            advance(len(queries.keys))
    table = pa.concat_tables(pieces)
    table = table.sort_by([(name, "ascending") for name in (group, "offset") if name in table.column_names])
    methods = [
        {"method": name, **_figures(table, name, table[group].to_numpy())}
        | {
            "bytes": sum(memory._arrays[each].nbytes for each in _NEEDS.get(name, memory._arrays)),
            "seconds": seconds[name],
        }
        | {
            each: None if name == "base" else getattr(recipe, each)
            for each in ("k", "sigma", "temperature", "strength")
        }
        for name, recipe in recipes.items()
    ]
    methods[0]["scaled_log_loss"] = float(table["scaled_loss"].to_numpy().mean())
    coverage |= {"stored_rows": len(memory), "tuning_rows": memory._tuning["rows"] if memory._tuning else 0}
    coverage["tuning_stored"] = (memory._tuning or {}).get("stored", 0)
    return Comparison(methods, coverage, table.drop_columns(["scaled", "scaled_loss", "knn_loss"]))


def _judge(memory: Memory, queries: Queries, labels: Array, recipes: dict[str, Recipe]) -> dict[str, Array]:
    """Each method's prediction, and its loss on the true label."""
    counts = {recipe.k for recipe in recipes.values() if recipe.strength} or {1}
    blocks = memory._blocks(queries, memory._search(queries, max(counts)))
    columns: dict[str, Array] = {}
    for name in recipes:
        columns |= {name: np.empty(len(labels), np.int64), f"{name}_loss": np.empty(len(labels))}
    for k in counts:
        for rows, around in blocks(k):
            truth = around.truth(torch.from_numpy(labels[rows]))
            for name, recipe in recipes.items():
                if (recipe.k if recipe.strength else min(counts)) == k:
                    columns[name][rows] = around.choose(recipe).cpu().numpy()
                    columns[f"{name}_loss"][rows] = losses(around.ballot(recipe), truth, recipe).cpu().numpy()
    return columns


def _added_seconds(memory: Memory, queries: Queries, recipes: dict[str, Recipe]) -> dict[str, float]:
    """For one prediction in a batch, from keys to the chosen label. For text that includes a pass through the head."""
    seconds = {}
    for name, recipe in recipes.items():
        start = time.perf_counter()
        for around in memory._around(queries, recipe.k) if recipe.strength else ():
            around.choose(recipe).cpu()
        seconds[name] = (time.perf_counter() - start) / len(queries.keys) if recipe.strength else 0.0
    return seconds


def _figures(table: pa.Table, name: str, groups: Array) -> dict[str, Any]:
    right, base, mixing = (table[each].to_numpy() == table["label"].to_numpy() for each in (name, "base", "mixing"))
    rate = GroupedRate()
    rate.add(groups, right)
    accuracy, loss = rate.result(), table[f"{name}_loss"].to_numpy()
    estimates: dict[str, Any] = {
        "accuracy": (accuracy["rate"], accuracy["low"], accuracy["high"]),
        "gain": paired_interval(right, base, groups) if name != "base" else [None] * 3,
        "gain_on_mixing": paired_interval(right, mixing, groups) if name == "resmem" else [None] * 3,
        "log_loss_change": [None] * 3,
    }
    if name in ("mixing", "resmem"):
        estimates["log_loss_change"] = grouped_interval(loss - table["base_loss"].to_numpy(), groups)
    figures = {
        key + end: each
        for key, three in estimates.items()
        for end, each in zip(("", "_low", "_high"), three, strict=True)
    }
    # Plain kNN gives 0 to any label that no neighbour has, so its loss is infinite.
    return figures | {"log_loss": None if name == "knn" else float(loss.mean())}
