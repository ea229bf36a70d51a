"""The axes of a candidate's plot, which its picture and its text drawing share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from discovery.review.page.model import Plot, Point
from featurize.features import FEATURES
from rule_export.language.ast import Condition, Rule
from rule_export.language.printer import format_value

_WIDE_RANGE = 12
"""Values that span more than this factor get a logarithmic axis."""


@dataclass(frozen=True)
class Axis:
    place: Callable[[float], float]
    """From 0 to 1."""
    ticks: Sequence[float]
    end: float = math.inf
    """Larger values are drawn here."""
    names: Sequence[str] = ()
    """Of the ticks."""


def plot_layout(rule: Rule, plot: Plot) -> tuple[list[Condition], list[Point], Axis, Axis]:
    conditions = [c for c in rule.guard if c.feature == plot.feature]
    points = [p for p in plot.points if 0 < p.speedup < math.inf and math.isfinite(p.value)]
    values = [*(p.value for p in points), *(x for x, _ in plot.answers), *thresholds_of(conditions)] or [0]
    across = _across(plot.feature, values) if FEATURES[plot.feature].has_thresholds else _slots(plot, values)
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
    names = [plot.categories[int(x)] if plot.categories else amount(plot.feature, x) for x in across.ticks]
    return conditions, points, replace(across, names=names), Axis(lambda x: place(min(x, end)), ticks, end)


def thresholds_of(conditions: Iterable[Condition]) -> list[float]:
    numbers = (float(c.value) for c in conditions if FEATURES[c.feature].has_thresholds)
    return list(filter(math.isfinite, numbers))


def beyond(points: Iterable[Point], up: Axis, mark: str) -> str:
    most = max((point.speedup for point in points), default=0)
    return f"   {mark} up to {most:,.0f}x" if most > up.end else ""


def _slots(plot: Plot, values: Sequence[float]) -> Axis:
    """A category, a flag or a small count gets as much room for each of its values."""
    ticks = list(map(float, range(len(plot.categories)))) or sorted({0.0, 1.0, *values})
    return Axis(lambda value: (ticks.index(value) + 0.5) / len(ticks), ticks)


def _across(feature: str, values: Sequence[float]) -> Axis:
    positive = [value for value in values if value > 0]
    low, high = min(values), max(values)
    is_whole = FEATURES[feature].is_whole
    if positive and high > _WIDE_RANGE * min(positive) and FEATURES[feature].unit != "share":
        base = 2.0 if is_whole else 10.0
        first, last = math.floor(math.log(min(positive), base)), math.floor(math.log(high, base) + 1e-9)
        step = max(math.ceil((last - first) / 5), 1)
        ticks = [base**n for n in range(first, last + 1) if n % step == 0]
        if low > 0:
            ticks = [tick for tick in ticks if tick >= low]
            return Axis(_placing(math.log, values), ticks)
        # A logarithm has no zero, so that gets a place of its own on the left.
        zero = base ** (first - max(step / 1.5, 0.5))
        return Axis(_placing(lambda x: math.log(max(x, zero)), values), [0, *ticks])
    rough = (high - low) / 5 or 1
    base, factors = (2.0, (1, 2)) if FEATURES[feature].unit == "bytes" else (10.0, (1, 2, 5, 10))
    sizes = (factor * base ** math.floor(math.log(rough, base)) for factor in factors)
    stride = max(next((size for size in sizes if size >= rough), rough), 1 if is_whole else 0)
    ticks = [n * stride for n in range(math.ceil(low / stride), math.floor(high / stride + 1e-9) + 1)]
    return Axis(_placing(float, values), ticks if high > low else [low])


def _placing(scale: Callable[[float], float], values: Iterable[float]) -> Callable[[float], float]:
    """With a margin at both ends."""
    low, high = min(scaled := list(map(scale, values))), max(scaled)
    return lambda value: 0.04 + 0.92 * (scale(value) - low) / (high - low) if high > low else 0.5


def amount(feature: str, value: float) -> str:
    if FEATURES[feature].unit == "bytes":
        return format_value(feature, value)
    for size, suffix in ((2**30, "Gi"), (2**20, "Mi"), (2**10, "Ki")):
        if value >= 8192 and value % size == 0:
            return f"{value / size:g} {suffix}"
    return f"{value:g}"
