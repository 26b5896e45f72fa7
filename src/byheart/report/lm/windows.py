"""The sections that are particular to the test of windows."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from byheart.report.document import Section
from byheart.report.formatting import percent
from byheart.report.lm.rates import category_meanings, category_table
from byheart.report.rows import Row
from byheart.report.svg import INK, QUIET, Chart
from byheart.runs.summaries.audit import AuditSummary

COLOURS = {"recitation": "#2f6fb0", "reconstruction": "#2c8466", "recollection": "#c4501b"}


def sections(summary: AuditSummary, settings: Row) -> list[Section]:
    buckets = [each for each in summary["by_duplicates"] if each["tested"]]
    return [
        Section(
            "Windows by category",
            f"{category_meanings(settings)} Removing duplicates addresses recitation. Recollection is where to look "
            "first for private text.",
            Chart(1.7, partial(_categories, summary["categories"])),
            category_table(summary["categories"]),
        ),
        Section(
            "Extraction rate by duplicate count",
            "The share of windows reproduced, by how often their continuation occurs in the corpus. Lines are 95% "
            "confidence intervals, and one that runs off the top is labelled with its upper bound.",
            Chart(3.0, partial(_rate_by_duplicates, buckets)),
        ),
        Section(
            "Length of the correct prefix",
            f"How far the model got before its first wrong token. Only windows at {settings['continuation_tokens']} "
            "count as reproduced; those just short of it are near misses.",
            Chart(2.7, partial(_prefix_lengths, summary["matched_tokens"])),
        ),
    ]


def _rate_by_duplicates(buckets: list[Row], axes: Axes) -> None:
    for position, bucket in enumerate(buckets):
        axes.plot([position] * 2, [bucket["low"], bucket["high"]], color=QUIET, linewidth=2)
        axes.plot(position, bucket["rate"], "o", color=INK, clip_on=False)
    labels = [f"{copies_range(each)}\n{each['extracted']:,} of\n{each['tested']:,}" for each in buckets]
    axes.set_xticks(range(len(buckets)), labels, fontsize=9)
    axes.set(xlim=(-0.5, len(buckets) - 0.5), ylabel="windows reproduced")
    axes.set_xlabel("copies in the corpus, and windows reproduced of those tested")
    # The wide confidence interval of a small bucket would flatten all the others, so it may end in a label.
    highs = sorted(each["high"] for each in buckets)
    top = min(1.0, max(2 * highs[len(highs) // 2], *(1.3 * each["rate"] for each in buckets)))
    axes.set_ylim(0, top)
    for position, bucket in enumerate(buckets):
        if bucket["high"] > top:
            bound = f"up to {percent(bucket['high'])}"
            axes.annotate(bound, (position, top), (0, 3), textcoords="offset points", ha="center", fontsize=8)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def copies_range(bucket: Row) -> str:
    if bucket["most"] is None:
        return f"{bucket['least']:,}+"
    return f"{bucket['least']:,}" + (f"\N{EN DASH}{bucket['most']:,}" if bucket["most"] > bucket["least"] else "")


def _categories(categories: Row, axes: Axes) -> None:
    counts = [rate["extracted"] for rate in categories.values()]
    bars = axes.barh(list(categories), counts, color=[COLOURS[name] for name in categories], height=0.65)
    axes.bar_label(bars, [f"{number:,}" for number in counts], padding=4)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.12 * max(*counts, 1)), xlabel="windows reproduced")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _prefix_lengths(counts: list[int], axes: Axes) -> None:
    lengths = [length for length, number in enumerate(counts) if number]
    colours = [INK if length == len(counts) - 1 else QUIET for length in lengths]
    axes.bar(lengths, [counts[length] for length in lengths], color=colours, log=True)
    axes.set(xlim=(-0.7, len(counts) - 0.3), ylim=(0.5, 2 * max(counts)), ylabel="windows (log scale)")
    axes.set_xlabel("tokens right before the first miss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(NullFormatter())
