"""The report of `train-classifier`."""

from byheart.report.document import Columns, Document, Section, tabulate
from byheart.report.formatting import percent
from byheart.report.lm.explanation import SOURCE
from byheart.report.lm.rates import interval
from byheart.report.plots import Line, lines
from byheart.report.rows import named
from byheart.runs.run import Run


def build(run: Run) -> Document:
    summary, losses = run.summary, run.table("losses").to_pylist()
    accuracy = summary["accuracy"]
    columns: Columns = {"kind": "{name}", "pieces to train on": "{trained:,}", "held out": "{held_out:,}"}
    chart = lines([Line("loss", losses, "loss")], "step", "step", "loss")
    return Document(
        f"Code classifier from {run.manifest['settings']['base']}",
        f"On held-out documents, the classifier is right for {percent(accuracy['rate'])} of the pieces "
        f"(95% CI: {interval(accuracy)}).",
        [
            f"Its F1 there is {summary['f1']:.3f}, and its ROC AUC {summary['roc_auc']:.3f}.",
            f"To use it, pass --classifier {run.path} to byheart explain.",
        ],
        tabulate(named(summary["pieces"]), columns),
        ["The held-out pieces come from the same two corpora. Other text will be harder to tell apart."],
        [Section("Training", f"The loss went from {losses[0]['loss']:.3f} to {losses[-1]['loss']:.3f}.", chart)],
        SOURCE,
    )
