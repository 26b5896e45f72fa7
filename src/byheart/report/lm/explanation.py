"""What `explain` found: its answer for the terminal, and its sections of the audit's report."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from byheart.report.document import Columns, Document, Section, Table, tabulate
from byheart.report.formatting import count, listed, percent
from byheart.report.lm.feature_charts import calibration, heatmap, histograms
from byheart.report.lm.rates import rate_text
from byheart.report.lm.windows import copies_range
from byheart.report.plots import Line, intervals, lines
from byheart.report.rows import Row, estimate, matching, side
from byheart.runs.run import Run

SOURCE = "after Prashanth et al., “Recite, Reconstruct, Recollect” (arXiv 2406.17746)"

_PREDICTORS = {
    "baseline": "baseline",
    "taxonomic": "by category",
    "partitioned": "best partition",
    "data_only": "data only",
}
_MORE = "An audit of more windows, or a larger --sample here, gives more."
_FROM_MODEL = ("continuation_perplexity", "prompt_perplexity", "sequence_perplexity")


def build(run: Run) -> Document:
    about, windows = run.summary["explain"], run.summary["windows"]
    scores = [row | {"title": _PREDICTORS[row["predictor"]]} for row in run.table("predictors").to_pylist()]
    correlations = run.table("correlations").to_pylist()
    known = [row for row in matching(correlations, category="all", kind="all") if row["spearman"] is not None]
    ranked = sorted(known, key=lambda row: -abs(row["spearman"]))
    overall = [row for row in matching(scores, category="all") if row["f1"] is not None]
    sections = [_distributions(run, correlations), *_correlations(correlations, ranked), *_divergence(run)]
    if overall:
        sections += [_predictors(scores), _calibration(run, overall)]
    if about["fitted"]:
        sections.append(_coefficients(run, about))
    limits = [
        "Perplexity comes from the audited model, so only the data-only predictor can forecast.",
        "Copies of one text can lie on both sides of the split by document, which flatters every predictor.",
    ]
    if about["settings"]["embedder"] is None:
        limits.append("There was no embedder, so matches were not counted.")
    by_kind = [f"{rate_text(share)} for {name}" for name, share in about["kinds"].items() if share["windows"]]
    return Document(
        "Why it was memorized",
        _headline(ranked, windows["extracted"], about["least_rows"]),
        [
            f"Features cover {count(about['windows']['rows'], 'window')}: the {windows['extracted']:,} "
            f"extracted, and a random {about['windows']['sampled']:,} of the {windows['tested']:,} tested.",
            f"The extraction rate, with its 95% CI, is {listed(by_kind)}.",
            *_generation(about["free_running"]),
            _split(about, bool(overall)),
        ],
        _scores(overall, "predictor", "{title}"),
        limits,
        sections,
        SOURCE,
    )


def _words(feature: str) -> str:
    return feature.replace("_", " ")


def _describe(row: Row) -> str:
    if row["feature"] == "templated":
        what = "no template" if row["spearman"] < 0 else "a template"
    else:
        what = f"{'low' if row['spearman'] < 0 else 'high'} {_words(row['feature'])}"
    return f"{what} (Spearman {row['spearman']:+.2f})"


def _headline(ranked: list[Row], extracted: int, least: int) -> str:
    if not ranked:
        return (
            f"With {count(extracted, 'extracted window')}, there are too few to analyse: it takes {least} extracted "
            f"and {least} not. {_MORE}"
        )
    of_data = [row for row in ranked if row["feature"] not in _FROM_MODEL]
    also = f", and in the data alone with {_describe(of_data[0])}" if of_data and of_data[0] is not ranked[0] else ""
    return f"Extraction correlates most with {_describe(ranked[0])}{also}."


def _generation(found: Row | None) -> Iterator[str]:
    if found and found["near_verbatim"]["windows"]:
        yield (
            f"Of the windows that were not extracted, the generated continuation is near-verbatim (at least "
            f"{found['similarity']:.0%} alike) for {rate_text(found['near_verbatim'])}, and is other corpus text for "
            f"{rate_text(found['other_training_text'])}."
        )


def _split(about: Row, tested: bool) -> str:
    train, _, test = about["split"].values()
    if not tested:
        return (
            f"There are too few windows of either class to {'test' if about['fitted'] else 'fit'} predictors: split by "
            f"document, {train['extracted']:,} of {train['windows']:,} to fit on and {test['extracted']:,} of "
            f"{test['windows']:,} to test on are extracted. {_MORE}"
        )
    said = (
        f"Predictors were fitted on {count(train['documents'], 'document')}, and tested at the natural base rate on "
        f"{test['documents']:,} others with {count(test['extracted'], 'extracted window')}."
    )
    if few := about["too_few"]:
        said += f" Too few of either class for their own regression: {listed(few)}, which use that of all windows."
    return said


def _scores(rows: list[Row], heading: str, name: str) -> Table:
    def cell(metric: str, row: Row) -> str:
        return "too few" if row["base_rate"] is None else estimate(row, metric, ".2f")

    titles = {"precision": "precision", "recall": "recall", "f1": "F1", "pr_auc": "PR AUC"}
    return tabulate(rows, {heading: name, **{title: partial(cell, metric) for metric, title in titles.items()}})


def _distributions(run: Run, correlations: list[Row]) -> Section:
    table = run.table("features")
    table = table.append_column("templated", table["template"].is_valid())
    names = [*dict.fromkeys(row["feature"] for row in correlations), "code_probability"]
    values = {_words(name): table[name].to_numpy().astype(float) for name in names}
    extracted = table["extracted"].to_numpy()
    medians = [
        f"{np.median(values['continuation perplexity'][rows]):,.2f} for {which}"
        for which, rows in {"extracted windows": extracted, "the others": ~extracted}.items()
        if rows.any()
    ]
    return Section(
        "Features", f"The median continuation perplexity is {listed(medians)}.", histograms(values, extracted)
    )


def _correlations(correlations: list[Row], ranked: list[Row]) -> Iterator[Section]:
    if not ranked:
        return
    grid: dict[str, dict[str, float | None]] = {}
    for row in matching(correlations, kind="all"):
        grid.setdefault(row["category"], {})[_words(row["feature"])] = row["spearman"]
    for row in matching(correlations, category="all"):
        grid.setdefault(row["kind"], {})[_words(row["feature"])] = row["spearman"]
    few = [subset for subset, column in grid.items() if all(each is None for each in column.values())]
    columns: Columns = {
        "feature": lambda row: _words(row["feature"]),
        "category": "{category}",
        "kind": "{kind}",
        "windows": "{windows:,}",
        "Pearson": "{pearson:+.2f}",
        "Spearman": "{spearman:+.2f}",
        "xi": "{xi:+.2f}",
    }
    yield Section(
        "Correlation with being extracted",
        f"The strongest correlation is with {_describe(ranked[0])}"
        + (f", and there are too few of either class for {listed(few)}." if few else "."),
        heatmap(grid, "Spearman correlation"),
        tabulate([row for row in correlations if row["spearman"] is not None], columns),
    )


def _divergence(run: Run) -> Iterator[Section]:
    rows = [row | {"copies": copies_range(row)} for row in run.table("divergence").to_pylist()]
    known = [row for row in rows if row["divergence"] is not None]
    if not known:
        return
    top = max(known, key=lambda row: row["divergence"] - row["chance"])
    floor = (top["low"] or 0) - top["chance"]
    overlapping = any((row["high"] or 1) - row["chance"] >= floor for row in known if row is not top)
    caveat = "though confidence intervals overlap" if overlapping else "clear of the other counts"
    if len(known) == 1:
        caveat = "the only count with enough windows"
    columns: Columns = {
        "copies": "{copies}",
        "extracted": "{extracted:,} of {windows:,}",
        "divergence": lambda row: "too few" if row["divergence"] is None else estimate(row, "divergence", ".2f"),
        "by chance": "{chance:.2f}",
    }
    drawn = [Line("divergence", known, "divergence", ("low", "high")), Line("with shuffled labels", known, "chance")]
    yield Section(
        "Divergence by duplicate count",
        f"Beyond chance, the perplexities of extracted and other windows differ most at {top['copies']} "
        f"{'copy' if top['most'] == 1 else 'copies'}, {caveat}.",
        lines(drawn, "copies", "copies in the corpus", "Jensen-Shannon, bits"),
        tabulate(rows, columns),
    )


def _predictors(scores: list[Row]) -> Section:
    own = matching(scores, predictor="taxonomic", category="all")[0]
    comparison = {1: "beats", -1: "trails", 0: "cannot be told from"}[side(own, "f1_gain")]
    name = "{category}: {title}"
    scored = {name.format_map(row): row for row in scores if row["f1"] is not None}
    return Section(
        "Predictors",
        f"A regression for each category {comparison} one for all windows: its F1 differs by "
        f"{estimate(own, 'f1_gain', '+.2f')}.",
        intervals(scored, "f1", "F1 on the test documents, with its 95% CI"),
        _scores(scores, "test windows: predictor", name),
    )


def _calibration(run: Run, overall: list[Row]) -> Section:
    rows, worst = run.table("calibration").to_pylist(), max(overall, key=lambda row: row["calibration_error"])
    curves = {title: matching(rows, predictor=name) for name, title in _PREDICTORS.items()}
    return Section(
        "Calibration",
        f"At a base rate of {percent(worst['base_rate'])}, the risks of the least well calibrated predictor "
        f"({worst['title']}) are off by {estimate(worst, 'calibration_error', '.2%')} on average.",
        calibration(curves),
    )


def _coefficients(run: Run, about: Row) -> Section:
    grid: dict[str, dict[str, float | None]] = {}
    for row in run.table("coefficients").to_pylist():
        if row["feature"] != "intercept":
            column = grid.setdefault(f"{_PREDICTORS[row['predictor']]}: {row['group']}", {})
            column[_words(row["feature"])] = row["coefficient"]
    cuts = [
        f"{_words(name)} of {round(least, 3):,.15g}"
        for name, least in about["fitted"].get("partitioned", {}).get("cuts", [])
    ]
    partition = "no partition had enough windows"
    if cuts:
        partition = f"the best partition cuts first at {cuts[0]}, then at {cuts[1]}"
    return Section(
        "Coefficients",
        f"Each is the change in log-odds for one standard deviation of a feature; {partition}.",
        heatmap(grid, "coefficient"),
    )
