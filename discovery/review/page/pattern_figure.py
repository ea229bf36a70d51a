"""The picture of a rule's pattern. Values flow down, and an outline holds what is fused."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.transforms import Affine2D

from discovery.review.page.figures import ACCENT, FAINT, INK, RULED, TINT, new_figure, page_style, svg_of
from discovery.review.page.markdown import shortened, visible
from discovery.review.page.model import Case
from discovery.review.page.pattern_boxes import Box, boxes_of
from rule_export.language.ast import Rule

_WIDTH_PX, _LEAST_HEIGHT_PX, _MOST_HEIGHT_PX = 230, 200, 320
_MARGIN, _GAP, _HEAD, _FOOT = 22, 14, 32, 44
_CHAR_WIDTH = 6.2
_OUTCOMES = {"fuse": "one kernel", "batch": "one batch", "fold": "new weights", "keep": "kept apart"}

_Place = tuple[float, float]


class _Sheet:
    """Pixels from the top left. A drawing that is too large for the page is scaled down, text and all."""

    def __init__(self, width: float, height: float) -> None:
        self._scale = scale = min(_WIDTH_PX / width, _MOST_HEIGHT_PX / height)
        self.figure = new_figure(_WIDTH_PX, height * scale)
        across = Affine2D().translate(-width / 2, -height).scale(scale / _WIDTH_PX, -1 / height)
        self._transform = across.translate(0.5, 0) + self.figure.transFigure

    def text(self, text: str, x: float, y: float, size_pt: float = 7.5, **style: Any) -> None:
        style = {"ha": "center", "size": size_pt * self._scale, **style}
        self.figure.text(x, y, visible(text), transform=self._transform, **style)

    def box(self, corner: _Place, width: float, height: float, **style: Any) -> None:
        rounded = "round,pad=0,rounding_size=7"
        self.figure.add_artist(
            FancyBboxPatch(corner, width, height, rounded, transform=self._transform, **style)
        )

    def arrow(self, start: _Place, end: _Place, bend: float = 0) -> None:
        arrow = FancyArrowPatch(
            start, end, arrowstyle="-|>", connectionstyle=f"arc3,rad={bend}", shrinkA=0, shrinkB=0
        )
        arrow.set(color=FAINT, mutation_scale=9 * self._scale, transform=self._transform)
        self.figure.add_artist(arrow)


@page_style
def pattern_svg(rule: Rule, example: Case | None) -> str:
    return svg_of(pattern_figure(rule, example))


def pattern_figure(rule: Rule, example: Case | None) -> Figure:
    boxes = boxes_of(rule, example)
    rows = _rows(boxes)
    across = max(map(len, rows))
    tall = 40 if any(box.example for box in boxes) else 24
    width = max(_WIDTH_PX, 2 * _MARGIN + 96 * across)
    height = max(_LEAST_HEIGHT_PX, _HEAD + _FOOT + len(rows) * (tall + _GAP))
    wide = min(170, (width - 2 * _MARGIN) / across - 8)
    step = min((height - _HEAD - _FOOT) / len(rows), 1.6 * tall)
    top = _HEAD + (height - _HEAD - _FOOT - step * len(rows)) / 2
    bottom = top + step * len(rows)
    middles = {
        box: (width / 2 + (at - (len(row) - 1) / 2) * (wide + 8), top + (depth + 0.5) * step)
        for depth, row in enumerate(rows)
        for at, box in enumerate(row)
    }

    sheet = _Sheet(width, height)
    sheet.box((10, top - 8), width - 20, bottom - top + 16, facecolor=TINT, edgecolor=ACCENT, linestyle="--")
    free_x, align = (14, "left") if len(rows[0]) % 2 else (width / 2, "center")
    sheet.text(_OUTCOMES[rule.rewrite], free_x, top - 14, ha=align, color=ACCENT, weight="bold")
    read = {source for box in boxes for source in box.reads}
    for at, box in enumerate(boxes):
        x, y = middles[at]
        for from_x, from_y in (middles[each] for each in dict.fromkeys(box.reads) if isinstance(each, int)):
            if y - from_y < 1.5 * step:
                sheet.arrow((from_x, from_y + tall / 2), (x, y - tall / 2))
            elif abs(from_x - x) < wide:  # It skips a row, so it goes round the boxes in it.
                sheet.arrow((from_x + wide / 2, from_y), (x + wide / 2, y), -_MARGIN / (y - from_y))
            else:
                sheet.arrow((from_x, from_y + tall / 2), (x + math.copysign(wide / 2, from_x - x), y))
        if at in rows[0]:
            sheet.arrow((x, top - 26), (x, y - tall / 2))
        if at not in read:
            sheet.arrow((x, y + tall / 2), (x, bottom + 24))
        _draw_box(sheet, box, middles[at], wide, tall)
    if example:
        caption = f"as in {shortened(example.model, 22)}: {''.join(example.inputs[:1])}"
        sheet.text(shortened(caption, int(width / 5.4)), width / 2, height - 6, 7)
    return sheet.figure


def _draw_box(sheet: _Sheet, box: Box, middle: _Place, wide: float, tall: float) -> None:
    (x, y), chars = middle, int(wide / _CHAR_WIDTH)
    sheet.box((x - wide / 2, y - tall / 2), wide, tall, facecolor="white", edgecolor=RULED, zorder=2)
    sheet.text(shortened(box.title, chars), x, y - 3 if box.example else y + 4, 8, color=INK, weight="bold")
    if box.example:
        sheet.text(shortened(box.example, chars), x, y + 13, 7)


def _rows(boxes: Sequence[Box]) -> list[list[int]]:
    depths: list[int] = []
    rows = defaultdict(list)
    for at, box in enumerate(boxes):
        depths.append(max((depths[s] + 1 for s in box.reads if isinstance(s, int)), default=0))
        rows[depths[at]].append(at)
    return [rows[depth] for depth in sorted(rows)]
