"""The picture of one feature of a guard: measured speedups, the condition, and the classifier's answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from discovery.review.page.figures import ACCENT, FAINT, INK, RULED, TINT, new_figure, page_style, svg_of
from discovery.review.page.model import Plot, Point
from discovery.review.page.plot_layout import Axis, beyond, plot_layout, thresholds_of
from featurize.features import FEATURES
from rule_export.language.ast import Condition, Rule
from rule_export.language.printer import format_guard

_SIZE_PX = 306, 200
"""Two fit side by side on a laptop."""
_LEFT, _WIDE, _BOTTOM, _TOP, _STRIP = 0.125, 0.85, 0.16, 0.89, 0.19
"""Shares of the picture. A layout engine would draw it twice."""
_COLOURS = {"win": "#1a7f4b", "tie": "#8a97a3", "loss": "#d0342c"}
_KEY = {
    "● win": (0.42, _COLOURS["win"]),
    "● tie": (0.54, _COLOURS["tie"]),
    "▼ loss": (0.645, _COLOURS["loss"]),
    "○ left out": (0.78, FAINT),
}
_MOST_FULL_NAMES = 5
_GOLDEN = 0.618


@page_style
def plot_svg(rule: Rule, plot: Plot) -> str:
    return svg_of(plot_figure(rule, plot))


def plot_figure(rule: Rule, plot: Plot) -> Figure:
    conditions, points, across, up = plot_layout(rule, plot)
    figure, floor = new_figure(*_SIZE_PX), _BOTTOM + (_STRIP + 0.04) * bool(plot.answers)
    axes = figure.add_axes((_LEFT, floor, _WIDE, _TOP - floor), xlim=(0, 1), ylim=(0, 1), xticks=[])
    axes.set_yticks(list(map(up.place, up.ticks)), [f"{round(tick, 2):g}x" for tick in up.ticks])
    axes.hlines(axes.get_yticks(), 0, 1, colors=[INK if tick == 1 else RULED for tick in up.ticks])
    _mark(axes, points, across, up, 0 if FEATURES[plot.feature].has_thresholds else 0.7 / len(across.ticks))
    if not points:
        axes.text(0.5, 0.7, "no label of this device", ha="center")
    if plot.answers:
        strip = figure.add_axes((_LEFT, _BOTTOM, _WIDE, _STRIP), xlim=(0, 1), ylim=(-0.12, 1.12))
        _answer(strip, plot, across, "keep" if rule.rewrite == "keep" else "fuse")
    for each in figure.axes:
        each.tick_params(colors=FAINT, left=False, pad=2)
        each.spines[:].set_visible(False)
        _shade(each, plot, conditions, across)
    letters = (
        None if len(across.names) <= _MOST_FULL_NAMES or not plot.categories else 50 // len(across.names)
    )
    figure.axes[-1].set_xticks(
        list(map(across.place, across.ticks)), [name[:letters] for name in across.names]
    )

    guard = format_guard(conditions) or f"{plot.feature} (there is no guard)"
    figure.text(_LEFT + _WIDE / 2, 0.015, guard, ha="center", color=ACCENT, weight="bold")
    figure.text(0.01, 0.93, f"speedup{beyond(points, up, '▲')}", color=INK)
    for name, (x, colour) in _KEY.items():
        figure.text(x, 0.93, name, color=colour)
    return figure


def _answer(strip: Axes, plot: Plot, across: Axis, verb: str) -> None:
    places, shares = zip(*((across.place(value), share) for value, share in plot.answers), strict=True)
    line = "-" if FEATURES[plot.feature].has_thresholds else "none"
    strip.plot(places, shares, linestyle=line, marker="s", markersize=3, color=ACCENT, gid="answers")
    strip.axhline(0.5, color=RULED, zorder=1)
    strip.set_yticks([0, 1], ["no", verb], color=ACCENT)
    strip.text(0.005, 0.5, "classifier", va="center", size=6.5, color=ACCENT)


def _shade(axes: Axes, plot: Plot, conditions: Sequence[Condition], across: Axis) -> None:
    """Where the conditions hold."""
    if not FEATURES[plot.feature].has_thresholds:
        half = 0.5 / len(across.ticks)
        for tick in across.ticks:
            value = {plot.feature: plot.categories[int(tick)] if plot.categories else tick}
            if all(condition.holds(value) for condition in conditions):
                axes.axvspan(across.place(tick) - half, across.place(tick) + half, color=TINT, zorder=0)
        return
    signed = [(c.comparison[0], across.place(x)) for c in conditions for x in thresholds_of([c])]
    axes.vlines([x for _, x in signed], *axes.get_ylim(), ACCENT, "dashed", gid="thresholds")
    left = max((x for sign, x in signed if sign == ">"), default=0)
    right = min((x for sign, x in signed if sign == "<"), default=1)
    if left < right and all(sign in "<>" for sign, _ in signed):
        axes.axvspan(left, right, color=TINT, zorder=0)


def _mark(axes: Axes, points: Iterable[Point], across: Axis, up: Axis, spread: float) -> None:
    """Matched losses lie on top, in a shape of their own for those who cannot tell red from green."""
    alike = defaultdict(list)
    for number, point in enumerate(points):
        marker = "v" if point.verdict == "loss" else "^" if point.speedup > up.end else "o"
        place = across.place(point.value) + spread * (number * _GOLDEN % 1 - 0.5), up.place(point.speedup)
        alike[point.matched, marker, _COLOURS.get(point.verdict, INK)].append(place)
    for (matched, marker, colour), places in sorted(alike.items()):
        axes.plot(
            *zip(*places, strict=True),
            linestyle="none",
            marker=marker,
            markersize=3.4 if marker == "o" else 4.6,
            markeredgewidth=0.75,
            fillstyle="full" if matched else "none",
            color=colour,
            alpha=0.75,
        )
