"""The report of `prune`, `finetune` and `swap-layers`."""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import cast

from byheart.report.document import Document, Row, Section, estimate, estimate_of, number, side, tabulate
from byheart.report.formatting import count
from byheart.report.plots import line_of, lines
from byheart.report.vision import SOURCE
from byheart.runs.run import Run
from byheart.runs.summaries.vision import EditSummary

_WORDS = {  # the edit, the horizontal axis, and the paper's control
    "vision prune": ("Pruning the {} of units with the highest UnitMem", "share of units zeroed", "random"),
    "vision finetune": ("Fine-tuning the {} with the highest delta", "layers fine-tuned", "last"),
    "vision swap-layers": ("Replacing the {} with the highest delta", "layers replaced", "random"),
}


def build(run: Run) -> Document:
    summary, (edit, x_label, control) = cast(EditSummary, run.summary), _WORDS[run.manifest["command"]]
    prunes, edits = run.manifest["command"] == "vision prune", run.table("edits").to_pylist()

    def amount(row: Row) -> str:
        return f"{100 * row['amount']:g}%" if prunes else count(int(row["amount"]), "layer")

    curves = {data: _pooled([row for row in edits if row["data"] == data]) for data in summary["probes"]}
    before, after = curves["probe"][0], [row for row in curves["probe"] if row["strategy"] == summary["strategy"]][-1]
    versus = [each for each in summary["comparisons"] if (each["data"], each["against"]) == ("probe", control)][-1]
    result = {1: "higher than", 0: "not clearly different from", -1: "lower than"}[side(versus["low"], versus["high"])]
    probe = summary["probes"]["probe"]
    columns: dict[str, Callable[[Row], str]] = {
        "choice": lambda row: row["strategy"] + (f", mean of {row['draws']}" if row["draws"] > 1 else ""),
        "amount": amount,
        "units" if prunes else "parameters": lambda row: f"{row['changed']:,.0f}",
        "accuracy (95% CI)": lambda row: estimate(row["accuracy"], row["low"], row["high"], ".1%"),
        "change": lambda row: estimate_of(row, "change", "+.1%"),
    }
    sections = [_curve(data, rows, summary, x_label, amount) for data, rows in curves.items()]
    saved = [row for row in edits if row["encoder"] and row["data"] == "probe"]
    where: dict[str, Callable[[Row], str]] = {"folder": lambda row: row["encoder"]}
    where["layers"] = lambda row: count(len(row["layers"]), "layer") if prunes else ", ".join(row["layers"])
    opening = "byheart.load_encoder opens each of them."
    if prunes and "unfolded" not in summary:  # then no mask is in the weights
        opening += " Only it applies the pruning: the weight files alone are those of the original."
    sections.append(Section("Saved encoders", opening, table=tabulate(saved, where)))
    done = edit.format(amount(after).removeprefix("1 "))
    return Document(
        f"Edits of {summary['encoder']}",
        f"{done} took probe accuracy from {before['accuracy']:.1%} to {after['accuracy']:.1%}.",
        [
            f"That is {result} the accuracy with {'the last' if control == 'last' else control} ones: the "
            f"difference is {estimate(versus['difference'], versus['low'], versus['high'], '+.1%')}, with its "
            "95% confidence interval.",
            f"Each edit was made on a copy, and a new linear probe was fitted on {probe['train']:,} images and "
            f"tested on {probe['test']:,} others, in {probe['classes']:,} classes, from {probe['name']}."
            + (f" Skipped: {count(probe['corrupt'], 'corrupt image')}." if probe["corrupt"] else ""),
            *_not_exported(summary.get("unfolded", {})),
        ],
        tabulate(curves["probe"], columns),
        [
            "The confidence intervals cover the choice of test images, not the variation by seed or random draw.",
            "A change in accuracy shows what the edited parts do for this task, not that any image was forgotten.",
        ],
        sections,
        source=SOURCE,
    )


def _not_exported(unfolded: dict[str, list[str]]) -> list[str]:
    folders = [folder for folder, layers in unfolded.items() if layers]
    layers = list(dict.fromkeys(layer for each in unfolded.values() for layer in each))
    if not folders:
        return []
    more = f" and {len(layers) - 3:,} more" if len(layers) > 3 else ""
    return [
        f"No weights can express the pruning of {', '.join(layers[:3])}{more}, so only byheart.load_encoder opens "
        f"{', '.join(folders)}. For weights that any library loads, prune other --layers."
    ]


def _pooled(edits: list[Row]) -> list[Row]:
    """One row for each strategy and amount. Random draws give their mean, and no confidence interval."""
    groups: dict[tuple[str, float], list[Row]] = {}
    for row in edits:
        groups.setdefault((row["strategy"], row["amount"]), []).append(row)
    pooled = []
    for rows in groups.values():
        merged = rows[0] | {name: fmean(row[name] for row in rows) for name in ("accuracy", "change", "changed")}
        merged |= {"draws": len(rows), "least": min(row["accuracy"] for row in rows)}
        merged["most"] = max(row["accuracy"] for row in rows)
        if len(rows) > 1:
            merged |= {"low": None, "high": None}
        if len(rows) > 1 or not rows[0]["amount"]:
            merged |= {"change_low": None, "change_high": None}
        pooled.append(merged)
    return pooled


def _curve(data: str, rows: list[Row], summary: EditSummary, x_label: str, amount: Callable[[Row], str]) -> Section:
    drawn = [
        line_of(strategy, [rows[0], *(row for row in rows if row["strategy"] == strategy)], "accuracy", "least", "most")
        for strategy in dict.fromkeys(row["strategy"] for row in rows[1:])
    ]
    columns: dict[str, Callable[[Row], str]] = {
        f"{summary['strategy']} against": lambda row: row["against"],
        "amount": amount,
        "difference": lambda row: number(row["difference"], "+.1%"),
        "95% CI": lambda row: f"{row['low']:+.1%} to {row['high']:+.1%}",
    }
    band = "A band spans the random draws. " if any(row["draws"] > 1 for row in rows) else ""
    return Section(
        f"Probe accuracy on {summary['probes'][data]['name']}",
        f"{band}The differences below are paired by test image.",
        partial(lines, data, drawn, sorted({row["amount"] for row in rows}), x_label, "accuracy", share=True),
        tabulate([each for each in summary["comparisons"] if each["data"] == data], columns),
    )
