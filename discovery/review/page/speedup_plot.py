"""Measured speedup against one feature, with the guard's thresholds marked: as SVG and as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from discovery.review.page.model import Plot, Point
from discovery.review.page.svg import ACCENT, FAINT, INK, RULED, TINT, Picture
from featurize.features import FEATURES
from rule_export.language.ast import Condition, Rule
from rule_export.language.printer import format_guard, format_value

_WIDTH, _HEIGHT = 440, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 432, 24, 164
_COLOURS = {"win": "#1a7f4b", "tie": "#8a97a3", "loss": "#d0342c"}
_MARKS = {"win": "+", "tie": "=", "loss": "x"}
_COLUMNS, _LINES = 64, 11
_WIDE_RANGE = 12
"""Values that span more than this factor get a logarithmic axis."""


@dataclass(frozen=True)
class _Axis:
    place: Callable[[float], float]
    """From 0 to 1."""
    ticks: Sequence[float]
    end: float = math.inf
    """Larger values are drawn here."""


def plot_svg(rule: Rule, plot: Plot) -> str:
    conditions, points, across, up = _layout(rule, plot)
    picture = Picture(_WIDTH, _HEIGHT, _WIDTH, _HEIGHT)

    def x_of(value: float) -> float:
        return _LEFT + across.place(value) * (_RIGHT - _LEFT)

    def y_of(speedup: float) -> float:
        return _BOTTOM - up.place(speedup) * (_BOTTOM - _TOP)

    left = max((x_of(float(c.value)) for c in conditions if c.comparison[0] == ">"), default=_LEFT)
    right = min((x_of(float(c.value)) for c in conditions if c.comparison[0] == "<"), default=_RIGHT)
    if all(c.comparison[0] in "<>" for c in conditions):
        picture.add("rect", x=left, y=_TOP, width=max(right - left, 0), height=_BOTTOM - _TOP, fill=TINT)
    for tick in up.ticks:
        y = y_of(tick)
        picture.add("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=INK if tick == 1 else RULED)
        picture.text(f"{tick:.3g}x", _LEFT - 5, y + 4, "end")
    for tick in across.ticks:
        picture.add("line", x1=x_of(tick), x2=x_of(tick), y1=_BOTTOM, y2=_BOTTOM + 4, stroke=FAINT)
        picture.text(_amount(plot.feature, tick), min(x_of(tick), _WIDTH - 22), _BOTTOM + 16)
    picture.add("line", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_BOTTOM, stroke=FAINT)
    for condition in conditions:
        x = x_of(float(condition.value))
        picture.add("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke=ACCENT, stroke_dasharray="5 3")
    for point in reversed(points):
        colour = _COLOURS.get(point.verdict, INK)
        fill = colour if point.matched else "none"
        x, y = x_of(point.value), y_of(point.speedup)
        if point.verdict == "loss":  # A shape of its own, for those who cannot tell red from green.
            picture.add("path", d=f"M{x:.1f} {y + 4:.1f}l-4 -7h8z", fill=fill, stroke=colour, opacity=0.8)
        elif point.speedup > up.end:
            picture.add("path", d=f"M{x:.1f} {y - 5:.1f}l-4 7h8z", fill=fill, stroke=colour, opacity=0.7)
        else:
            picture.add("circle", cx=x, cy=y, r=2.8, fill=fill, stroke=colour, opacity=0.7)
    guard = format_guard(conditions) or f"{plot.feature} (the guard has no threshold)"
    picture.text(guard, (_LEFT + _RIGHT) / 2, _HEIGHT - 5, fill=ACCENT, font_weight="600")
    picture.text(f"measured speedup{_beyond(points, up, '▲')}", 4, 14, "start", fill=INK, font_weight="600")
    for x, key, colour in zip((228, 266, 300), ("● win", "● tie", "▼ loss"), _COLOURS.values(), strict=True):
        picture.text(key, x, 14, "start", fill=colour)
    picture.text("○ not matched", _RIGHT, 14, "end")
    return str(picture)


def plot_lines(rule: Rule, plot: Plot) -> list[str]:
    """Where labels share a cell, the worst match shows."""
    conditions, points, across, up = _layout(rule, plot)

    def column_of(value: float) -> int:
        return round(across.place(value) * (_COLUMNS - 1))

    def line_of(speedup: float) -> int:
        return round((1 - up.place(speedup)) * (_LINES - 1))

    cells = [["-" if line == line_of(1) else " "] * _COLUMNS for line in range(_LINES)]
    for point in reversed(points):
        mark = "^" if point.speedup > up.end else _MARKS.get(point.verdict, "?")
        cells[line_of(point.speedup)][column_of(point.value)] = mark if point.matched else "."
    thresholds = {column_of(float(condition.value)) for condition in conditions}
    for line, column in ((line, column) for line in cells for column in thresholds):
        line[column] = "|" if line[column] in " -." else line[column]
    names = {line_of(tick): f"{tick:.3g}x" for tick in (*up.ticks, 1)}
    scale = ""
    for tick in across.ticks:
        name = _amount(plot.feature, tick)
        if (start := 8 + column_of(tick) - len(name) // 2) > len(scale):
            scale = scale.ljust(start) + name
    marked = f", | at {format_guard(conditions)}" if conditions else " (the guard has no threshold)"
    return [
        f"measured speedup against {plot.feature}{marked}",
        *(f"{names.get(at, ''):>6}  {''.join(line)}".rstrip() for at, line in enumerate(cells)),
        scale,
        f"{'':8}+ win   = tie   x loss   . not matched{_beyond(points, up, '^')}",
    ]


def _layout(rule: Rule, plot: Plot) -> tuple[list[Condition], list[Point], _Axis, _Axis]:
    conditions = [c for c in rule.guard if c.feature == plot.feature and math.isfinite(float(c.value))]
    points = [p for p in plot.points if 0 < p.speedup < math.inf and math.isfinite(p.value)]
    values = [*(p.value for p in points), *(float(c.value) for c in conditions)] or [0]
    speedups = sorted([0.8, 1.25, *(point.speedup for point in points)])
    # A few huge wins would flatten the rest. Losses are never cut off.
    end = max(4, 2 * speedups[int(0.95 * (len(speedups) - 1))])
    speedups = [min(speedup, end) for speedup in speedups]
    place = _placing(math.log2, speedups)
    # Doublings of a speedup, in as many steps as give at most seven lines.
    low, high = math.log2(min(speedups)), math.log2(max(speedups))
    step = math.ceil((high - low) / 6)
    ticks = [2.0**n for n in range(math.ceil(low), math.floor(high) + 1) if n % step == 0]
    ticks += [x for x in (0.67, 0.8, 1.25, 1.5) if high - low < 2 and low <= math.log2(x) <= high]
    return conditions, points, _across(plot.feature, values), _Axis(lambda x: place(min(x, end)), ticks, end)


def _beyond(points: Iterable[Point], up: _Axis, mark: str) -> str:
    most = max((point.speedup for point in points), default=0)
    return f"   {mark} up to {most:,.0f}x" if most > up.end else ""


def _across(feature: str, values: Sequence[float]) -> _Axis:
    positive = [value for value in values if value > 0]
    low, high = min(values), max(values)
    is_whole = FEATURES[feature].is_whole
    if positive and high > _WIDE_RANGE * min(positive):
        base = 2.0 if is_whole else 10.0
        first, last = math.floor(math.log(min(positive), base)), math.floor(math.log(high, base) + 1e-9)
        step = max(math.ceil((last - first) / 5), 1)
        ticks = [base**n for n in range(first, last + 1) if n % step == 0]
        if low > 0:
            ticks = [tick for tick in ticks if tick >= low]
            return _Axis(_placing(math.log, values), ticks)
        # A logarithm has no zero, so that gets a place of its own on the left.
        zero = base ** (first - max(step / 1.5, 0.5))
        return _Axis(_placing(lambda x: math.log(max(x, zero)), values), [0, *ticks])
    rough = (high - low) / 5 or 1
    base, factors = (2.0, (1, 2)) if FEATURES[feature].unit == "bytes" else (10.0, (1, 2, 5, 10))
    sizes = (factor * base ** math.floor(math.log(rough, base)) for factor in factors)
    stride = max(next((size for size in sizes if size >= rough), rough), 1 if is_whole else 0)
    ticks = [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride + 1e-9) + 1)]
    return _Axis(_placing(float, values), ticks if high > low else [low])


def _placing(scale: Callable[[float], float], values: Iterable[float]) -> Callable[[float], float]:
    """With a margin at both ends."""
    low, high = min(scaled := list(map(scale, values))), max(scaled)
    return lambda value: 0.04 + 0.92 * (scale(value) - low) / (high - low) if high > low else 0.5


def _amount(feature: str, value: float) -> str:
    if FEATURES[feature].unit == "bytes":
        return format_value(feature, value)
    for size, suffix in ((2**30, "Gi"), (2**20, "Mi"), (2**10, "Ki")):
        if value >= 8192 and value % size == 0:
            return f"{value / size:g} {suffix}"
    return f"{value:g}"
