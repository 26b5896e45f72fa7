"""The report of `prune`, `finetune` and `swap-layers`."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import cast

from byheart.report.document import Columns, Document, Section, tabulate
from byheart.report.formatting import count
from byheart.report.plots import Line, lines
from byheart.report.rows import Row, estimate, matching, side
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

    curves = {data: list(_pooled(matching(edits, data=data))) for data in summary["probes"]}
    before, after = curves["probe"][0], matching(curves["probe"], strategy=summary["strategy"])[-1]
    versus = matching(summary["comparisons"], data="probe", against=control)[-1]
    result = {1: "higher than", 0: "not clearly different from", -1: "lower than"}[side(versus, "difference")]
    probe = summary["probes"]["probe"]
    columns: Columns = {
        "choice": lambda row: row["strategy"] + (f", mean of {row['draws']}" if row["draws"] > 1 else ""),
        "amount": amount,
        "units" if prunes else "parameters": "{changed:,.0f}",
        "accuracy (95% CI)": lambda row: estimate(row, "accuracy", ".1%"),
        "change": lambda row: estimate(row, "change", "+.1%"),
    }
    sections = [_curve(data, rows, summary, x_label, amount) for data, rows in curves.items()]
    saved = [row for row in edits if row["encoder"] and row["data"] == "probe"]
    where: Columns = {"folder": "{encoder}"}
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
            f"difference is {estimate(versus, 'difference', '+.1%')}, with its "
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


def _not_exported(unfolded: dict[str, list[str]]) -> Iterator[str]:
    if folders := [folder for folder, layers in unfolded.items() if layers]:
        layers = list(dict.fromkeys(layer for each in unfolded.values() for layer in each))
        more = f" and {len(layers) - 3:,} more" if len(layers) > 3 else ""
        yield (
            f"No weights can express the pruning of {', '.join(layers[:3])}{more}, so only byheart.load_encoder opens "
            f"{', '.join(folders)}. For weights that any library loads, prune other --layers."
        )


def _pooled(edits: list[Row]) -> Iterator[Row]:
    """One row for each strategy and amount. Random draws give their mean, and no confidence interval."""
    for strategy, amount in dict.fromkeys((row["strategy"], row["amount"]) for row in edits):
        rows = matching(edits, strategy=strategy, amount=amount)
        merged = rows[0] | {name: fmean(row[name] for row in rows) for name in ("accuracy", "change", "changed")}
        merged |= {"draws": len(rows), "least": min(row["accuracy"] for row in rows)}
        merged["most"] = max(row["accuracy"] for row in rows)
        if len(rows) > 1:
            merged |= {"low": None, "high": None}
        if len(rows) > 1 or not amount:
            merged |= {"change_low": None, "change_high": None}
        yield merged


def _curve(data: str, rows: list[Row], summary: EditSummary, x_label: str, amount: Callable[[Row], str]) -> Section:
    drawn = [
        Line(strategy, [rows[0], *matching(rows, strategy=strategy)], "accuracy", ("least", "most"))
        for strategy in dict.fromkeys(row["strategy"] for row in rows[1:])
    ]
    columns: Columns = {
        f"{summary['strategy']} against": "{against}",
        "amount": amount,
        "difference": "{difference:+.1%}",
        "95% CI": "{low:+.1%} to {high:+.1%}",
    }
    band = "A band spans the random draws. " if any(row["draws"] > 1 for row in rows) else ""
    return Section(
        f"Probe accuracy on {summary['probes'][data]['name']}",
        f"{band}The differences below are paired by test image.",
        lines(drawn, "amount", x_label, "accuracy", share=True),
        tabulate(matching(summary["comparisons"], data=data), columns),
    )
