"""The answer of `localize`, in sentences and one table."""

from collections.abc import Callable
from typing import Any

from byheart.report.story import Row, Story, Table, estimate, estimate_of, number, side, tabulate
from byheart.report.vision.sections import SETS, sections, unit_table
from byheart.report.words import count, listed
from byheart.runs.run import Run


def tell(run: Run) -> Story:
    summary, units = run.summary, run.table("unit_layers").to_pylist()
    layers = run.table("layers").to_pylist() if "layers" in summary["tables"] else []
    headline, finding = _with_reference(summary, layers) if layers else _alone(summary, units)
    return Story(
        f"Memorization in {summary['encoder']}, on {summary['sets']['images']['name']}",
        headline,
        [finding, *_overlaps(summary), _coverage(run)],
        _layer_table(layers) if layers else unit_table(units),
        _limits(run),
        list(sections(run, layers, units)),
    )


def _with_reference(summary: Row, layers: list[Row]) -> tuple[str, str]:
    output = summary["output"]
    meaning = (
        "LayerMem runs from -1 to 1. It is positive where the encoder keeps the views of an image closer "
        "together than a reference that never saw it."
    )
    if "gap" not in output:
        score = estimate(output["layermem"], output["low"], output["high"])
        return f"LayerMem at the output is {number(output['layermem'], '+.3f')}, with no control.", (
            f"With its 95% interval that is {score}. One encoder may be smoother than the other on all images, so "
            f"without held-out images this is no evidence of memorization. {meaning}"
        )
    headline = {
        1: "The encoder memorized these images: they score above unseen ones.",
        0: "These images score no higher than unseen ones, within the interval.",
        -1: "These images score below unseen ones.",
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


def _overlaps(summary: Row) -> list[str]:
    return [
        f"Warning: {about['also_in_images']:,} of the {SETS[name]} images are also among the scored ones, "
        "so that control is not clean and hides part of any gap."
        for name, about in summary["sets"].items()
        if about["also_in_images"]
    ]


def _coverage(run: Run) -> str:
    summary, settings = run.summary, run.manifest["settings"]
    sets, (channels, height, width) = summary["sets"], summary["shape"]
    scored = [f"{each['scored']:,} of {each['total']:,} {SETS[name]} images" for name, each in sets.items()]
    views = "without augmentation" if settings["augment"] == "none" else f"in {count(settings['views'], 'view')} each"
    sentences = [
        f"Scored: {listed(scored)}, {views}, at {width} x {height} pixels and {count(channels, 'channel')}, "
        f"{'normalized' if summary['mean'] else 'not normalized'}.",
        f"Dead units, which score 0: {summary['dead_units']:,} of {summary['units']:,}.",
    ]
    corrupt = [row["name"] for row in run.table("sources").to_pylist() if row["error"]]
    if corrupt:
        more = ", ..." if len(corrupt) > 3 else ""
        sentences.append(f"Skipped: {count(len(corrupt), 'corrupt image')} ({', '.join(corrupt[:3])}{more}).")
    if others := sum(each["other_files"] for each in sets.values()):
        sentences.append(f"Passed over: {count(others, 'hidden or other file')}.")
    if "heldout" in sets and (fewer := sets["heldout"]["scored"]) < sets["images"]["scored"]:
        sentences.append(f"UnitMem grows with the number of images, so its gap compares {fewer:,} of each.")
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
    else:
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
