"""The report of `resmem eval`, and what `resmem fit` says of a store."""

from functools import partial
from pathlib import Path
from typing import Any

from byheart.report.document import Document, Row, Section, estimate_of, number, side, tabulate
from byheart.report.formatting import count, duration, size
from byheart.report.plots import Bar, intervals
from byheart.runs.run import Run

SOURCE = "after Yang et al., “ResMem: Learn what you can and memorize the rest” (arXiv 2302.01576)"
NAMES = {"base": "base model", "knn": "plain kNN", "mixing": "kNN-LM mixing", "resmem": "ResMem"}

_HOLDS_TEXT = "The store contains the text that it was made from, token by token. Guard it like that text."
_HOLDS_ROWS = "The store contains the training rows' keys and labels. Guard it like the training data."


def points(row: Row, name: str) -> str:
    """A difference of accuracies with its interval, in percentage points."""
    return estimate_of({key: value and 100 * value for key, value in row.items() if key.startswith(name)}, name, "+.2f")


def describe_store(path: Path, facts: dict[str, Any]) -> list[str]:
    text, settings, tuning = facts["kind"] != "classifier", facts["settings"], facts["tuning"]
    unit = "token" if text else "row"
    chosen = ", ".join(f"{name} {value:.3g}" for name, value in settings.items())
    if not settings["strength"]:
        chosen = "no correction helped, so the store predicts as the base model does"
    return [
        f"Stored {count(facts['arrays']['labels'][1][0], unit)} in {path} ({size(path.stat().st_size)}).",
        f"{'Tuned on ' + count(tuning['rows'], unit) if tuning else 'Not tuned'}: {chosen}.",
        _HOLDS_TEXT if text else _HOLDS_ROWS,
    ]


def build(run: Run) -> Document:
    summary, names = run.summary, run.manifest["inputs"]
    methods, text = summary["methods"], summary["kind"] != "classifier"
    own, rows = methods["resmem"], list(methods.values())
    loss = (
        {"perplexity": lambda row: number(row["perplexity"], ".2f")}
        if text
        else {"log-loss": lambda row: number(row["log_loss"])}
    )
    columns = {
        "method": lambda row: NAMES[row["method"]],
        "accuracy": lambda row: estimate_of(row, "accuracy", ".2%"),
        "points gained": lambda row: points(row, "gain"),
        **loss,
        "stored": lambda row: size(row["bytes"]) if row["bytes"] else "-",
        "added time": lambda row: duration(row["seconds"]) if row["seconds"] else "-",
    }
    bars = [Bar(NAMES[row["method"]], *(row[f"gain{end}"] for end in ("", "_low", "_high"))) for row in rows[1:]]
    settings = {name: partial(_setting, name) for name in ("k", "sigma", "temperature", "strength")}
    return Document(
        f"ResMem: {names['store']} on {names['data']}",
        _headline(methods, summary["coverage"], text),
        [
            _coverage(summary["coverage"], text),
            _comparison(own, methods["base"], text),
            *_training(summary["training"]),
        ],
        tabulate(rows, columns),
        _limits(summary, text),
        [
            Section(
                "Gain in accuracy over the base model",
                "Each line is a 95% interval for the difference on the same "
                + ("tokens, counted by document." if text else "rows."),
                partial(intervals, "gain", bars, "accuracy gained", share=True),
            ),
            Section(
                "Settings",
                "Strength is the factor on ResMem's correction, and the share that mixing gives to the neighbours.",
                table=tabulate(rows[1:], {"method": columns["method"], **settings}),
            ),
        ],
        SOURCE,
    )


def _setting(name: str, row: Row) -> str:
    return number(row[name], ".3g")


def _headline(methods: dict[str, Row], coverage: dict[str, Any], text: bool) -> str:
    shown, measure = coverage.get("new", methods), "next-token accuracy" if text else "accuracy"
    own = shown["resmem"]
    change = f"from {shown['base']['accuracy']:.2%} to {own['accuracy']:.2%}"
    if not text and coverage["stored"] == coverage["tested"]:
        return f"All these rows are in the memory, so the change {change} shows recall, and no gain on new data."
    if "new" in coverage:
        measure += f" on the {count(coverage['tested'] - coverage['stored'], 'row')} that it has not stored"
    if not methods["resmem"]["strength"]:
        return f"No correction is applied, so the {measure} stays at {own['accuracy']:.2%}."
    return {
        1: f"ResMem raises the {measure} {change}.",
        -1: f"ResMem lowers the {measure} {change}.",
        0: f"ResMem moves the {measure} {change}, which chance could explain.",
    }[side(own["gain_low"], own["gain_high"])]


def _coverage(coverage: dict[str, Any], text: bool) -> str:
    unit, stored_unit = coverage["unit"], "token" if text else "row"
    said = f"Tested {coverage['tested']:,} of {count(coverage['given'], unit)}"
    said += f" ({count(coverage['tokens'], 'token')})" if text else ""
    said += f", with {count(coverage['stored_rows'], stored_unit)} in the memory."
    if coverage["tuned_on"]:
        said += f" Left out because they were tuned on: {coverage['tuned_on']:,}."
    if coverage["stored"]:
        said += (
            f" {'Left out because they are' if text else 'Counted in the table, but also'} in the memory: "
            f"{coverage['stored']:,}."
        )
    if coverage["tuning_rows"]:
        said += f" Each method was tuned on the same {count(coverage['tuning_rows'], 'other ' + stored_unit)}"
        return said + (
            f", of which {coverage['tuning_stored']:,} are in the memory." if coverage["tuning_stored"] else "."
        )
    return f"{said} The store is not tuned, and the peers borrow its k and sigma: pass --validation to tune all three."


def _comparison(own: Row, base: Row, text: bool) -> str:
    verdict = {1: "beats", -1: "trails", 0: "cannot be told from"}[
        side(own["gain_on_mixing_low"], own["gain_on_mixing_high"])
    ]
    said = f"In accuracy ResMem {verdict} kNN-LM mixing, at {points(own, 'gain_on_mixing')} points."
    said += f" It changes the base model's log-loss of {base['log_loss']:.3f} by {estimate_of(own, 'log_loss_change')}"
    scaled = base["scaled_log_loss"] - base["log_loss"]
    return said + ("." if text or not scaled else f"; a tuned temperature alone changes it by {scaled:+.3f}.")


def _training(training: dict[str, float] | None) -> list[str]:
    if training is None:
        return []
    said = f"The base model is right on {training['accuracy']:.1%} of the stored rows"
    said += f", and its residuals there have a mean length of {training['residual']:.3f}."
    return [said + " That leaves little to remember." * (training["accuracy"] > 0.99)]


def _limits(summary: dict[str, Any], text: bool) -> list[str]:
    return [
        "The 95% intervals cover the choice of test data, and not of the base model's training run.",
        *["One document gives no interval for a difference."] * (text and summary["coverage"]["tested"] < 2),
        *["The settings were tuned for this report, and the store keeps its old ones."] * summary["retuned"],
        "Only exact copies of stored or tuning data are recognized.",
        "Added time is for one prediction in a batch, on this machine.",
        _HOLDS_TEXT if text else _HOLDS_ROWS,
    ]
