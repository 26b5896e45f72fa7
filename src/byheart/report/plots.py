"""Charts that any report can use: lines with bands, confidence intervals, and distributions by layer."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from byheart.report.document import Row
from byheart.report.formatting import one_line
from byheart.report.svg import COLOURS, INK, QUIET, chart

_MOST_TICKS = 24
_LEVEL_CHARACTERS = 70  # tick labels that are longer in all are slanted


class Line(NamedTuple):
    label: str
    values: Sequence[float | None]
    lows: Sequence[float | None] | None = None
    highs: Sequence[float | None] | None = None


def line_of(label: str, rows: list[Row], *columns: str) -> Line:
    """From the columns of the values, and perhaps those of the band's ends."""
    return Line(label, *([row.get(column) for row in rows] for column in columns))


def lines(
    name: str,
    drawn: list[Line],
    steps: Sequence[Any],
    xlabel: str,
    ylabel: str,
    share: bool = False,
    log: str = "",
    layers: bool = True,
) -> Markup:
    """`steps` are names, such as those of layers, or numbers. `log` names the logarithmic axes, as in "xy"."""

    def draw(axes: Axes) -> None:
        named = isinstance(steps[0], str)
        places = np.arange(len(steps)) if named else np.array(steps)
        for number, line in enumerate(drawn):
            colour, marker = COLOURS[number % len(COLOURS)], "o" if len(steps) <= 50 else None
            axes.plot(
                places, np.array(line.values, float), color=colour, marker=marker, ms=4, label=one_line(line.label)
            )
            if line.lows is not None:
                band = np.array(line.lows, float), np.array(line.highs, float)
                axes.fill_between(places, *band, color=colour, alpha=0.15, linewidth=0)
        axes.set(**{f"{axis}scale": "log" for axis in log})
        axes.minorticks_off()
        if "y" in log:
            axes.yaxis.set_major_formatter("{x:g}")
        if named:
            axes.axhline(0, color=QUIET, linewidth=0.7, zorder=0)
            (_name_layers if layers else name_steps)(axes, steps)
        elif len(steps) <= _MOST_TICKS:
            axes.set_xticks(places, [f"{each:,.10g}" for each in steps])
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=min(len(drawn), 4), fontsize=9)

    return chart(name, 3.6, draw)


class Bar(NamedTuple):
    label: str
    value: float | None
    low: float | None
    high: float | None


def intervals(name: str, bars: list[Bar], xlabel: str, share: bool = False) -> Markup:
    """A dot and a line for each estimate, from the top down, beside a line at zero."""

    def draw(axes: Axes) -> None:
        places, (values, lows, highs) = range(len(bars)), np.array([bar[1:] for bar in bars], float).T
        axes.axvline(0, color=QUIET, linewidth=0.7)
        axes.hlines(places, lows, highs, color=COLOURS[1])
        axes.plot(values, places, "o", color=COLOURS[1])
        axes.set_yticks(places, [one_line(bar.label) for bar in bars])
        axes.set(xlabel=xlabel, ylim=(len(bars) - 0.5, -0.5))
        if share:
            axes.xaxis.set_major_formatter(PercentFormatter(1))

    return chart(name, 0.8 + 0.3 * len(bars), draw)


def distributions(name: str, layers: list[str], sets: dict[str, list[Any]]) -> Markup:
    """For each set, one box a layer."""

    def draw(axes: Axes) -> None:
        for number, (label, values) in enumerate(sets.items()):
            places = np.arange(len(layers)) + 0.38 * (number - (len(sets) - 1) / 2)
            options: Any = {"widths": 0.32, "whis": (0, 100), "showcaps": False, "patch_artist": True}
            options |= {"medianprops": {"color": INK}, "whiskerprops": {"color": QUIET}}
            box = {"facecolor": COLOURS[number], "edgecolor": "none", "alpha": 0.6}
            axes.boxplot(values, positions=places, boxprops=box, label=label, **options)
        _name_layers(axes, layers)
        axes.set(ylim=(-0.02, 1.02), ylabel="UnitMem")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=9)

    return chart(name, 3.6, draw)


def _name_layers(axes: Axes, layers: Sequence[str]) -> None:
    shared = min(len(os.path.commonpath([each.replace(".", "/").lstrip("/") for each in layers])), 40)
    name_steps(axes, [each[shared:].lstrip(".") or each for each in layers])


def name_steps(axes: Axes, steps: Sequence[str]) -> None:
    shown = range(0, len(steps), -(-len(steps) // _MOST_TICKS))
    names = [one_line(steps[each])[-22:] for each in shown]
    crowded = len(names) * max(map(len, names)) > _LEVEL_CHARACTERS
    slant: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "fontsize": 8} if crowded else {}
    axes.set_xticks(shown, names, **slant)
