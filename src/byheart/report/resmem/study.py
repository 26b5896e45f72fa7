"""The report of `resmem study`."""

from collections.abc import Callable
from functools import partial
from typing import cast

from byheart.report.document import Columns, Document, Section, Table, tabulate
from byheart.report.formatting import duration, size
from byheart.report.plots import Line, lines
from byheart.report.resmem.evaluation import COST_COLUMNS, NAMES, SOURCE
from byheart.report.rows import Row, matching, number, points, side
from byheart.runs.run import Run
from byheart.runs.summaries.resmem import StudySummary

Trial = dict[str, Row]  # by method

_SWEEPS = {
    "epochs": ("Length of first-stage training", "epochs of training"),
    "width": ("Model size", "hidden units"),
    "rows": ("Data size", "training rows"),
}


def build(run: Run) -> Document:
    summary, seeds = cast(StudySummary, run.summary), run.manifest["settings"]["seeds"]
    trials: dict[tuple[int, ...], Trial] = {}
    for row in summary["trials"]:
        trials.setdefault((row["width"], row["epochs"], row["rows"]), {})[row["method"]] = row

    def sweep(name: str) -> list[Trial]:
        fixed = {key: value for key, value in summary["usual"].items() if key != name}
        matching = [each for each in trials.values() if fixed.items() <= each["base"].items()]
        return sorted(matching, key=lambda each: each["base"][name])

    sides = [side(each["resmem"], "gain") for each in trials.values()]
    gains, usual = [100 * each["resmem"]["gain"] for each in trials.values()], summary["usual"]
    sections = [_sweep(name, [each for each in sweep(name) if each["base"]["width"]]) for name in _SWEEPS]
    sections.append(_cost([each["resmem"] for each in sweep("rows")]))
    if summary["language"]:
        sections.append(_language(summary["language"], run.manifest["inputs"]["model"]))
    return Document(
        f"ResMem study: {run.manifest['inputs']['images']}",
        f"Across {len(trials)} base models, ResMem adds {min(gains):+.1f} to {max(gains):+.1f} points of accuracy.",
        [
            f"The 95% confidence interval over {seeds} seeds shows a gain for {sides.count(1)} of them, "
            f"and a loss for {sides.count(-1)}.",
            f"Unless varied, the base model has {usual['width']} hidden units and trains for {usual['epochs']} epochs "
            f"on {usual['rows']:,} rows. Every method is tuned on other rows, and tested on "
            f"{summary['trials'][0]['tested']:,.0f} more. Accuracies are in %, as mean ± standard deviation.",
        ],
        _accuracies(sweep("width"), "base model", lambda row: f"{row['width']} units" if row["width"] else "logistic"),
        ["A seed changes the split and the training.", "Times are for this machine."],
        [*sections, *(_theory(summary, each) for each in sorted({row["dimensions"] for row in summary["theory"]}))],
        SOURCE,
    )


def _mean_and_sd(row: Row, name: str, scale: float = 100) -> str:
    return "-" if row[name] is None else f"{scale * row[name]:.2f} ± {scale * row[name + '_spread']:.2f}"


def _accuracies(trials: list[Trial], heading: str, name: Callable[[Row], str]) -> Table:
    def accuracy(method: str, trial: Trial) -> str:
        return _mean_and_sd(trial[method], "accuracy")

    columns: Columns = {
        heading: lambda each: name(each["base"]),
        "on training rows": lambda each: number(100 * each["base"]["training_accuracy"], ".1f"),
        **{"base" if method == "base" else title: partial(accuracy, method) for method, title in NAMES.items()},
        "ResMem's gain": lambda each: points(each["resmem"], "gain"),
    }
    return tabulate(trials, columns)


def _sweep(name: str, trials: list[Trial]) -> Section:
    title, across = _SWEEPS[name]
    first, last = trials[0]["resmem"], trials[-1]["resmem"]
    drawn = [Line(NAMES[method], [each[method] for each in trials], "gain") for method in ("mixing", "knn")]
    drawn.insert(0, Line("ResMem", [each["resmem"] for each in trials], "gain", ("gain_low", "gain_high")))
    return Section(
        title,
        f"Against {across}, ResMem gains {100 * first['gain']:+.2f} points at {first[name]:,}, and "
        f"{100 * last['gain']:+.2f} at {last[name]:,}. The band is its 95% confidence interval over seeds.",
        lines(drawn, name, across, "accuracy gained", share=True, log="x"),
        _accuracies(trials, across, lambda row: f"{row[name]:,}"),
    )


def _cost(rows: list[Row]) -> Section:
    columns: Columns = {
        "training rows": "{rows:,}",
        "stored": lambda row: size(row["bytes"]),
        "added time a prediction": lambda row: duration(row["seconds"]),
    }
    said = f"The memory takes {rows[-1]['bytes'] / rows[-1]['rows']:,.0f} bytes a row."
    said += " A trial that chose no correction adds no time."
    return Section("Memory and time", said, table=tabulate(rows, columns))


def _language(rows: list[Row], model: str) -> Section:
    base, own = rows[0], rows[-1]
    columns: Columns = {
        "method": lambda row: NAMES[row["method"]],
        "accuracy": lambda row: _mean_and_sd(row, "accuracy"),
        "points gained": lambda row: points(row, "gain"),
        "perplexity": lambda row: _mean_and_sd(row, "perplexity", 1),
    }
    return Section(
        "Language model",
        f"With {own['rows']:,.0f} tokens stored, the next-token accuracy of {model} on {own['tested']:,.0f} tokens of "
        f"other documents goes from {base['accuracy']:.2%} to {own['accuracy']:.2%}.",
        table=tabulate(rows, columns | COST_COLUMNS),
    )


def _theory(summary: StudySummary, dimensions: int) -> Section:
    rows = matching(summary["theory"], dimensions=dimensions)
    first, last = rows[0], rows[-1]
    names = {"resmem": "ResMem", "base": "base model", "knn": "plain 1-NN", "expected": "(1 - L)² × 1-NN"}  # noqa: RUF001
    drawn = [Line(title, rows, name) for name, title in names.items()]
    return Section(
        f"Theory: linear regression in {dimensions} dimensions",
        f"The base model's norm is held to L = {summary['norm']}, where the truth's is 1. From {first['rows']:,} to "
        f"{last['rows']:,} rows its risk goes from {first['base']:.3g} to {last['base']:.3g}, and ResMem's from "
        f"{first['resmem']:.3g} to {last['resmem']:.3g}.",
        lines(drawn, "rows", "training rows", "mean squared error", log="xy"),
    )
