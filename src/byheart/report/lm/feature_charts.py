"""The charts of `explain`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.ticker import EngFormatter, LogLocator, PercentFormatter

from byheart.report.plots import legend_above
from byheart.report.rows import Row
from byheart.report.svg import COLOURS, INK, QUIET, Chart

_COLUMNS = 3
_BINS = 24
_LINEAR = ("templated", "huffman bits", "code probability")


def histograms(values: dict[str, Any], extracted: Any) -> Chart:
    """A panel for each feature. Each class's bars add up to 1."""
    down = -(-len(values) // _COLUMNS)

    def draw(panels: Any) -> None:
        for axes, (name, column) in zip(panels.flat, values.items(), strict=False):
            shown = column if name in _LINEAR else np.log10(np.maximum(column, 0.5))
            edges = np.histogram_bin_edges(shown, _BINS)
            for label, rows, colour in (("not extracted", ~extracted, QUIET), ("extracted", extracted, COLOURS[0])):
                shares = np.histogram(shown[rows], edges)[0] / max(rows.sum(), 1)
                axes.stairs(shares, edges, fill=True, color=colour, alpha=0.6, label=label)
            if name not in _LINEAR:
                _name_powers(axes, edges[0], edges[-1])
            axes.set_title(name, fontsize=9, loc="left")
            axes.set_yticks([])
            axes.tick_params(labelsize=8)
            axes.spines["left"].set_visible(False)
        for axes in panels.flat[len(values) :]:
            axes.set_axis_off()
        panels.flat[0].figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)

    return Chart(0.4 + 1.2 * down, draw, (down, _COLUMNS))


def _name_powers(axes: Axes, low: float, high: float) -> None:
    """Ticks for an axis of logarithms, on which zero stands at one half."""
    ticks = list(LogLocator(numticks=6, subs=(1, 3) if high - low < 2.5 else (1,)).tick_values(10**low, 10**high))
    ticks = [each for each in ticks if each >= 1 and low - 0.1 <= np.log10(each) <= high + 0.1] or [round(10**high)]
    named = {np.log10(0.5): "0"} if low < -0.29 else {}
    named |= {np.log10(max(each, 1)): EngFormatter(sep="", places=0)(each) for each in ticks}
    axes.set_xticks(list(named), list(named.values()))


def heatmap(columns: dict[str, dict[str, float | None]], what: str) -> Chart:
    rows = list(dict.fromkeys(row for column in columns.values() for row in column))
    cells = np.array([[column.get(row) for column in columns.values()] for row in rows], float)
    reach = max(1.0, np.nanmax(abs(cells)))
    crowded = len(columns) * max(map(len, columns)) > 90  # characters of the columns' labels
    norm = SymLogNorm(1, vmin=-reach, vmax=reach)

    def draw(axes: Axes) -> None:
        axes.pcolormesh(np.ma.masked_invalid(cells), cmap="RdBu_r", norm=norm, edgecolors="white")
        for (row, column), value in np.ndenumerate(cells):
            if not np.isnan(value):
                colour = "white" if abs(norm(value) - 0.5) > 0.3 else INK
                axes.text(column + 0.5, row + 0.5, f"{value:+.2f}", ha="center", va="center", fontsize=8, color=colour)
        slant: Any = {"rotation": 35, "ha": "left"} if crowded else {}
        axes.set_xticks(np.arange(len(columns)) + 0.5, list(columns), fontsize=9, **slant)
        axes.set_yticks(np.arange(len(rows)) + 0.5, rows, fontsize=9)
        axes.xaxis.tick_top()
        axes.tick_params(length=0)
        axes.set(ylim=(len(rows), 0), xlabel=what, frame_on=False)

    return Chart(0.26 * len(rows) + (1.7 if crowded else 0.7), draw)


def calibration(curves: dict[str, list[Row]]) -> Chart:
    def draw(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=QUIET, linewidth=0.7)
        for colour, (label, rows) in zip(COLOURS, curves.items(), strict=False):
            if rows:
                risks, rates, weights = (np.array([row[name] for row in rows]) for name in ("risk", "rate", "weight"))
                axes.scatter(risks, rates, 8 + 14 * np.log1p(weights), colour, alpha=0.7, linewidths=0, label=label)
        for scale, axis in ((axes.set_xscale, axes.xaxis), (axes.set_yscale, axes.yaxis)):
            scale("function", functions=(lambda x: np.sign(x) * np.sqrt(abs(x)), lambda x: x * abs(x)))
            axis.set_ticks([0, 0.01, 0.1, 0.25, 0.5, 1])
            axis.set_major_formatter(PercentFormatter(1, 0))
        axes.set(xlim=(-0.002, 1.1), ylim=(-0.004, 1.15))
        axes.set(xlabel="predicted risk (larger dots stand for more windows)", ylabel="share extracted")
        legend_above(axes)

    return Chart(3.4, draw)
