"""The answer of `localize`, in sentences and one table."""

from collections.abc import Callable, Iterator
from typing import Any

from byheart.report.document import Document, Row, Table, estimate, estimate_of, number, side, tabulate
from byheart.report.formatting import count, listed
from byheart.report.vision import SOURCE
from byheart.report.vision.sections import SETS, sections, unit_table
from byheart.runs.run import Run


def build(run: Run) -> Document:
    summary, units = run.summary, run.table("unit_layers").to_pylist()
    layers = run.table("layers").to_pylist() if "layers" in summary["tables"] else []
    headline, finding = _with_reference(summary, layers) if layers else _alone(summary, units)
    return Document(
        f"Memorization in {summary['encoder']}, on {summary['sets']['images']['name']}",
        headline,
        [finding, *_warnings(summary), _coverage(run)],
        _layer_table(layers) if layers else unit_table(units),
        _limits(run),
        list(sections(run, layers, units)),
        source=SOURCE,
    )


def _with_reference(summary: Row, layers: list[Row]) -> tuple[str, str]:
    output = summary["output"]
    meaning = (
        "LayerMem runs from -1 to 1. It is positive where the encoder keeps the views of an image closer "
        "together than a reference that never saw it."
    )
    if output["layermem"] is None or output.get("gap", 0) is None:
        return "The output could not be scored.", (
            "Both encoders give one answer for all views of these images there, so only the layers below can say "
            f"anything. {meaning}"
        )
    if "gap" not in output:
        score = estimate(output["layermem"], output["low"], output["high"])
        return f"LayerMem at the output is {number(output['layermem'], '+.3f')}, with no control.", (
            f"With its 95% interval that is {score}. One encoder may be smoother than the other on all images, so "
            f"without held-out images this is no evidence of memorization. {meaning}"
        )
    higher = "These images score above the held-out ones: memorization, if the two sets are otherwise alike."
    headline = {
        1: "The encoder memorized these images: they score above unseen ones." if summary["random_split"] else higher,
        0: "At the output, these images cannot be told from unseen ones.",
        -1: "At the output, these images score below unseen ones.",
    }[side(output["gap_low"], output["gap_high"])]
    above = [row for row in layers if side(row["gap_low"], row["gap_high"]) > 0]
    where = f"The gap's interval is above zero in {len(above):,} of {count(len(layers), 'layer')}"
    if above:
        where += f", and the gap is largest at {max(above, key=lambda row: row['gap'])['layer']}"
    return headline, (
        f"At the output, LayerMem is {number(output['layermem'], '+.3f')} on them and "
        f"{number(output['heldout_layermem'], '+.3f')} on held-out images: a gap, with its 95% interval, of "
        f"{estimate_of(output, 'gap')}. {where}. {meaning}"
    )


def _alone(summary: Row, units: list[Row]) -> tuple[str, str]:
    score = f"Mean UnitMem is {summary['unitmem']:.3f} over {count(summary['units'], 'unit')}"
    meaning = "UnitMem is 1 for a unit that only one image drives, and 0 for one that all drive alike."
    if "gap" not in units[0]:
        return f"{score}, with no control.", (
            f"{meaning} It is often just as high on images that the encoder never saw, so without held-out images "
            "it shows how selective units are, not that anything was memorized."
        )
    above = sum(side(row["gap_low"], row["gap_high"]) > 0 for row in units)
    return f"UnitMem is above that of unseen images in {above:,} of {count(len(units), 'layer')}.", (
        f"{score}. A layer counts when the 95% interval of its gap is above zero, which chance alone does for "
        f"one layer in 40. {meaning}"
    )


def _warnings(summary: Row) -> Iterator[str]:
    heldout, classes = summary["sets"].get("heldout"), summary["sets"]["images"]["classes"]
    if heldout and heldout.get("dropped"):
        yield f"Dropped from the held-out images: {count(heldout['dropped'], 'copy', 'copies')} of training images."
    elif heldout and heldout["also_seen"]:  # the first release scored them
        yield f"Warning: {heldout['also_seen']:,} of the held-out images are also among the training images."
    if summary.get("constant_output"):
        yield "Warning: an encoder gives one output for all views of an image. Its scores mean little."
    if heldout and summary["reference"] and "dejavu" not in summary and (classes or heldout["classes"]):
        yield "Deja Vu was not run: it needs both sets labelled, with classes in common."


def _coverage(run: Run) -> str:
    summary, settings = run.summary, run.manifest["settings"]
    sets, (channels, height, width) = summary["sets"], summary["shape"]
    scored = [f"{each['scored']:,} of {each['total']:,} {SETS[name]} images" for name, each in sets.items()]
    views = "without augmentation" if settings["augment"] == "none" else f"in {count(settings['views'], 'view')} each"
    sentences = [
        f"Scored: {listed(scored)}, {views}, at {width} x {height} pixels and {count(channels, 'channel')}, "
        f"{'normalized' if summary['mean'] else 'not normalized'}.",
        f"The output has {count(summary['output_width'], 'feature')}.",
        f"Dead units, which score 0: {summary['dead_units']:,} of {summary['units']:,}.",
    ]
    if classes := sets["images"]["classes"]:
        sentences.append(f"Classes: {', '.join(name[:30] for name in classes[:10])}{', ...' * (len(classes) > 10)}.")
    corrupt = [row["name"] for row in run.table("sources").to_pylist() if row["error"]]
    if corrupt:
        more = ", ..." if len(corrupt) > 3 else ""
        sentences.append(f"Skipped: {count(len(corrupt), 'corrupt image')} ({', '.join(corrupt[:3])}{more}).")
    if others := sum(each["other_files"] for each in sets.values()):
        sentences.append(f"Passed over: {count(others, 'hidden or other file')}.")
    if "heldout" in sets and (fewer := sets["heldout"]["scored"]) < sets["images"]["scored"]:
        sentences.append(f"UnitMem grows with the number of images, so its table compares {fewer:,} of each.")
    return " ".join(sentences)


def _layer_table(layers: list[Row]) -> Table:
    columns: dict[str, Callable[[Row], str]] = {
        "layer": lambda row: row["layer"],
        "LayerMem": lambda row: number(row["layermem"], "+.3f"),
        "delta": lambda row: number(row["delta"], "+.3f"),
    }
    if "gap" in layers[0]:
        columns["held-out"] = lambda row: number(row["heldout_layermem"], "+.3f")
        columns["gap (95% interval)"] = lambda row: estimate_of(row, "gap")
    else:
        columns["LayerMem"] = lambda row: estimate(row["layermem"], row["low"], row["high"])
    if any(row["undefined"] for row in layers):
        columns["images without a score"] = lambda row: f"{row['undefined']:,}"
    return tabulate(layers, columns)


def _limits(run: Run) -> list[str]:
    summary: dict[str, Any] = run.summary
    limits = []
    if "heldout" not in summary["sets"]:
        limits.append("No control was run. Pass --heldout with like images that no encoder saw.")
    elif not summary["random_split"]:
        limits.append("A gap means memorization only if the held-out images are of the same kind as the others.")
    if summary["reference"] is None:
        limits.append("There is no reference encoder, so no LayerMem. UnitMem often misses what LayerMem finds.")
    else:
        limits += [
            "The intervals cover the choice of images, not the luck of training. byheart vision study measures that.",
            "Scores show where a gap is visible, not where it is stored: in early layers, differences between "
            "crops drown it.",
            "Means can differ while single images do not. No image's score proves that it was trained on.",
        ]
    if run.manifest["settings"]["raw"]:
        limits.append("Raw distances change with the scale of activations, which has nothing to do with memorization.")
    return limits
