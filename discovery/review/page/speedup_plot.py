"""The picture of measured speedup against one feature, with the guard's thresholds marked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from discovery.review.page.figures import ACCENT, FAINT, INK, RULED, TINT, new_figure, page_style, svg_of
from discovery.review.page.model import Plot, Point
from discovery.review.page.plot_layout import Axis, amount, beyond, plot_layout
from rule_export.language.ast import Rule
from rule_export.language.printer import format_guard

_SIZE_PX = 440, 200
_AXES = 0.1, 0.19, 0.86, 0.69
"""Left, bottom, width and height, as shares of the picture. A layout engine would draw it twice."""
_COLOURS = {"win": "#1a7f4b", "tie": "#8a97a3", "loss": "#d0342c"}
_KEY = {
    "● win": (0.54, _COLOURS["win"]),
    "● tie": (0.625, _COLOURS["tie"]),
    "▼ loss": (0.7, _COLOURS["loss"]),
    "○ not matched": (0.8, FAINT),
}


@page_style
def plot_svg(rule: Rule, plot: Plot) -> str:
    return svg_of(plot_figure(rule, plot))


def plot_figure(rule: Rule, plot: Plot) -> Figure:
    conditions, points, across, up = plot_layout(rule, plot)
    figure = new_figure(*_SIZE_PX)
    axes = figure.add_axes(_AXES, xlim=(0, 1), ylim=(0, 1))
    axes.set_xticks(list(map(across.place, across.ticks)), [amount(plot.feature, x) for x in across.ticks])
    axes.set_yticks(list(map(up.place, up.ticks)), [f"{tick:.3g}x" for tick in up.ticks])
    axes.tick_params(colors=FAINT, left=False, pad=2)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color(FAINT)
    axes.hlines(axes.get_yticks(), 0, 1, colors=[INK if tick == 1 else RULED for tick in up.ticks])

    thresholds = [(condition.comparison[0], across.place(float(condition.value))) for condition in conditions]
    axes.vlines([x for _, x in thresholds], 0, 1, colors=ACCENT, linestyles="dashed", gid="thresholds")
    left = max((x for sign, x in thresholds if sign == ">"), default=0)
    right = min((x for sign, x in thresholds if sign == "<"), default=1)
    if left < right and all(sign in "<>" for sign, _ in thresholds):
        axes.axvspan(left, right, color=TINT, zorder=0)
    _mark(axes, points, across, up)

    guard = format_guard(conditions) or f"{plot.feature} (the guard has no threshold)"
    figure.text(0.53, 0.025, guard, ha="center", color=ACCENT, weight="bold")
    figure.text(0.01, 0.93, f"measured speedup{beyond(points, up, '▲')}", color=INK, weight="bold")
    for name, (x, colour) in _KEY.items():
        figure.text(x, 0.93, name, color=colour)
    return figure


def _mark(axes: Axes, points: Iterable[Point], across: Axis, up: Axis) -> None:
    """Matched losses lie on top, in a shape of their own for those who cannot tell red from green."""
    alike = defaultdict(list)
    for point in points:
        marker = "v" if point.verdict == "loss" else "^" if point.speedup > up.end else "o"
        place = across.place(point.value), up.place(point.speedup)
        alike[point.matched, marker, _COLOURS.get(point.verdict, INK)].append(place)
    for (matched, marker, colour), places in sorted(alike.items()):
        axes.plot(
            *zip(*places, strict=True),
            linestyle="none",
            marker=marker,
            markersize=4.2 if marker == "o" else 5.5,
            markeredgewidth=0.75,
            fillstyle="full" if matched else "none",
            color=colour,
            alpha=0.75,
        )
