"""The report of `train-classifier`."""

from functools import partial

from byheart.report.document import Document, Section, Table
from byheart.report.formatting import percent
from byheart.report.lm.explanation import SOURCE
from byheart.report.lm.rates import interval
from byheart.report.plots import line_of, lines
from byheart.runs.run import Run


def build(run: Run) -> Document:
    summary, losses = run.summary, run.table("losses").to_pylist()
    accuracy = summary["accuracy"]
    pieces = [[kind, f"{each['trained']:,}", f"{each['held_out']:,}"] for kind, each in summary["pieces"].items()]
    return Document(
        f"Code classifier from {run.manifest['settings']['base']}",
        f"On held-out documents, the classifier is right for {percent(accuracy['rate'])} of the pieces "
        f"(95% CI: {interval(accuracy)}).",
        [
            f"Its F1 there is {summary['f1']:.3f}, and its ROC AUC {summary['roc_auc']:.3f}.",
            f"To use it, pass --classifier {run.path} to byheart explain.",
        ],
        Table(["kind", "pieces to train on", "held out"], pieces),
        ["The held-out pieces come from the same two corpora. Other text will be harder to tell apart."],
        [
            Section(
                "Training",
                f"The loss went from {losses[0]['loss']:.3f} to {losses[-1]['loss']:.3f}.",
                partial(
                    lines, "losses", [line_of("loss", losses, "loss")], [row["step"] for row in losses], "step", "loss"
                ),
            )
        ],
        SOURCE,
    )
