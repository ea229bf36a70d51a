"""A candidate's pattern and plot, drawn in characters for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from discovery.review.page.model import Case, Plot
from discovery.review.page.pattern_boxes import boxes_of
from discovery.review.page.plot_layout import beyond, plot_layout, thresholds_of
from rule_export.language.ast import Rule
from rule_export.language.printer import format_guard

_MARKS = {"win": "+", "tie": "=", "loss": "x"}
_COLUMNS, _LINES = 64, 11


def pattern_lines(rule: Rule, example: Case | None) -> list[str]:
    """A tree from each result down to what it reads."""
    boxes = boxes_of(rule, example)
    uses = Counter(source for box in boxes for source in box.reads)
    drawn: set[int] = set()

    def lines(at: int | str) -> Iterator[str]:
        if isinstance(at, str):
            yield at
            return
        box = boxes[at]
        name = f"[{box.title}]" + f" #{at + 1}" * (uses[at] > 1)
        if at in drawn:
            yield name
            return
        drawn.add(at)
        yield name + f"  such as {box.example}" * bool(box.example)
        for place, source in enumerate(box.reads, start=1):
            first, *rest = lines(source)
            yield f" +-< {first}"
            yield from (f" {'|' if place < len(box.reads) else ' '}   {line}" for line in rest)

    return [line for at in range(len(boxes)) if not uses[at] for line in lines(at)]


def plot_lines(rule: Rule, plot: Plot) -> list[str]:
    """Where labels share a cell, the worst match shows."""
    conditions, points, across, up = plot_layout(rule, plot)

    def column_of(value: float) -> int:
        return round(across.place(value) * (_COLUMNS - 1))

    def line_of(speedup: float) -> int:
        return round((1 - up.place(speedup)) * (_LINES - 1))

    cells = [["-" if line == line_of(1) else " "] * _COLUMNS for line in range(_LINES)]
    for point in reversed(points):
        mark = "^" if point.speedup > up.end else _MARKS.get(point.verdict, "?")
        cells[line_of(point.speedup)][column_of(point.value)] = mark if point.matched else "."
    thresholds = set(map(column_of, thresholds_of(conditions)))
    for line, column in ((line, column) for line in cells for column in thresholds):
        line[column] = "|" if line[column] in " -." else line[column]
    names = {line_of(tick): f"{tick:.3g}x" for tick in (*up.ticks, 1)}
    scale = ""
    for tick, name in zip(across.ticks, across.names, strict=True):
        if (start := 8 + column_of(tick) - len(name) // 2) > len(scale):
            scale = scale.ljust(start) + name
    marked = f", {'| at' if thresholds else 'for'} {format_guard(conditions)}" if conditions else ""
    answers = [" "] * _COLUMNS
    for value, share in plot.answers:
        answers[column_of(value)] = "Y" if share > 0.5 else "n"
    return [
        f"measured speedup against {plot.feature}{marked}",
        *(f"{names.get(at, ''):>6}  {''.join(line)}".rstrip() for at, line in enumerate(cells)),
        scale,
        *[f"{'':8}{''.join(answers)}  the classifier: Y or n"] * bool(plot.answers),
        f"{'':8}+ win   = tie   x loss   . not matched{beyond(points, up, '^')}",
    ]
