"""Places a plan's kernels on a grid, in linear time. Values flow down."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence

COLUMNS = 4


def grid_places(producers: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """A column and a row for each kernel. Kernels are in run order, and known by their positions.

    Each lies as low as its readers allow, so that what one layer needs stands beside it and not at the top.
    """
    heights = [0] * len(producers)
    for at in reversed(range(len(producers))):
        for producer in producers[at]:
            heights[producer] = max(heights[producer], heights[at] + 1)
    layers: defaultdict[int, list[int]] = defaultdict(list)
    read = {producer for own in producers for producer in own}
    for at, own in enumerate(producers):
        if own and at not in read:  # A result stays beneath what makes it.
            heights[at] = min(heights[producer] for producer in own) - 1
        layers[heights[at]].append(at)
    places, row = [(0, 0)] * len(producers), 0
    for height in sorted(layers, reverse=True):
        wishes = {
            at: statistics.fmean([places[p][0] for p in producers[at]] or [COLUMNS]) for at in layers[height]
        }
        ordered = sorted(wishes, key=wishes.__getitem__)
        for start in range(0, len(ordered), COLUMNS):
            line, column = ordered[start : start + COLUMNS], -1
            for number, at in enumerate(line):
                wish = int(wishes[at]) if producers[at] else 0
                column = min(max(column + 1, wish), COLUMNS - len(line) + number)
                places[at] = column, row
            row += 1
    return places
