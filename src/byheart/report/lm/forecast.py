"""The report of `forecast`."""

from byheart.report.document import Columns, Document, Section, tabulate
from byheart.report.formatting import count, percent
from byheart.report.lm.coverage import corpus_notes
from byheart.report.lm.explanation import SOURCE
from byheart.report.rows import estimate, named
from byheart.runs.run import Run


def build(run: Run) -> Document:
    summary = run.summary
    windows, predictor, documents = summary["windows"], summary["predictor"], summary["documents"]
    test = predictor["test"]
    record = "There were too few test windows to measure how good the predictor is."
    if test["f1"] is not None:
        record = (
            "On held-out documents of its own audit, the flag had precision "
            f"{estimate(test, 'precision', '.2f')} and "
            f"recall {estimate(test, 'recall', '.2f')}, at a base rate of {percent(test['base_rate'])}."
        )
    rate = windows["expected"] / windows["windows"]
    share = percent(rate)
    if windows["windows"] < windows["possible"]:
        share += f", or about {rate * windows['possible']:,.0f} in the whole corpus"
    expected: Columns = {"expected": "{expected:,.1f}"}
    columns: Columns = {"category": "{name}", "windows": "{windows:,}", "flagged": "{flagged:,}", **expected}
    riskiest = tabulate(summary["riskiest"], {"document": "{place}", **expected})
    why = "These have the most windows that are expected to be reproduced."
    return Document(
        f"Forecast for {summary['corpus']['name']}",
        f"{windows['flagged']:,} of {count(windows['windows'], 'window')} are flagged as at risk of being memorized.",
        [
            f"Their risks and the others' add up to {windows['expected']:,.0f} windows ({share}) that a model like "
            f"{predictor['model']}, trained as it was, would reproduce. A window is flagged from a risk of "
            f"{percent(predictor['threshold'])}. {record}",
            f"The forecast covers {windows['windows']:,} of {count(windows['possible'], 'window')}. Of "
            f"{count(documents['total'], 'document')}, {documents['too_short']:,} are shorter than one window. "
            + " ".join(corpus_notes(summary["corpus"])),
        ],
        tabulate(named(summary["categories"]), columns),
        [
            "This is a forecast and no measurement: audit the model once it is trained.",
            f"The predictor learned from one model and a corpus of {predictor['corpus_tokens']:,} tokens; this one has "
            f"{summary['tokens']:,}. Another model size, corpus or number of epochs shifts every risk, by an "
            "unknown amount.",
        ],
        [Section("Documents most at risk", why, table=riskiest)],
        SOURCE,
    )
