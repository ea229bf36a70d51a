"""A drawing of a rule's pattern, as SVG and as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from discovery.review.page.markdown import shortened
from discovery.review.page.model import Case
from discovery.review.page.svg import ACCENT, FAINT, INK, RULED, TINT, Picture
from rule_export.language.ast import ANYTHING, OMITTED, AttentionPattern, MergePattern, Rule
from rule_export.language.units import format_number

_SHOWN = 230, 200
_MARGIN, _GAP, _HEAD, _FOOT = 22, 14, 32, 44
_CHAR_WIDTH = 6.2
_OUTCOMES = {"fuse": "one kernel", "batch": "one batch", "fold": "new weights", "keep": "kept apart"}


@dataclass(frozen=True)
class _Box:
    title: str
    reads: tuple[int | str, ...]
    """Earlier boxes, and names of values from outside."""
    example: str = ""


def pattern_svg(rule: Rule, example: Case | None) -> str:
    """Values flow down, and the outline holds what is fused."""
    boxes = _boxes(rule, example)
    rows = _rows(boxes)
    across = max(map(len, rows))
    tall = 40 if any(box.example for box in boxes) else 24
    width = max(_SHOWN[0], 2 * _MARGIN + 96 * across)
    height = max(_SHOWN[1], _HEAD + _FOOT + len(rows) * (tall + _GAP))
    wide = min(170, (width - 2 * _MARGIN) / across - 8)
    step = min((height - _HEAD - _FOOT) / len(rows), 1.6 * tall)
    top = _HEAD + (height - _HEAD - _FOOT - step * len(rows)) / 2
    middles = {
        box: (width / 2 + (at - (len(row) - 1) / 2) * (wide + 8), top + (depth + 0.5) * step)
        for depth, row in enumerate(rows)
        for at, box in enumerate(row)
    }
    scale = min(_SHOWN[0] / width, 1)
    picture = Picture(width, height, _SHOWN[0], min(height * scale, 1.6 * _SHOWN[1]))
    bottom = top + step * len(rows)
    picture.add(
        "rect", x=10, y=top - 8, width=width - 20, height=bottom - top + 16, rx=10, fill=TINT, stroke=ACCENT
    ).set("stroke-dasharray", "5 3")
    free_x, anchor = (14, "start") if len(rows[0]) % 2 else (width / 2, "middle")
    picture.text(_OUTCOMES[rule.rewrite], free_x, top - 14, anchor, fill=ACCENT, font_weight="600")
    read = {source for box in boxes for source in box.reads}
    for at, box in enumerate(boxes):
        x, y = middles[at]
        sources = [middles[source] for source in dict.fromkeys(box.reads) if isinstance(source, int)]
        for from_x, from_y in sources:
            # An edge that skips a row goes round the boxes in it.
            bow = wide * 0.8 if y - from_y > 1.5 * step and abs(from_x - x) < wide else 0
            _arrow(picture, from_x + bow / 2.5, from_y + tall / 2, x + bow / 2.5, y - tall / 2, bow)
        if at in rows[0]:
            _arrow(picture, x, top - 26, x, y - tall / 2)
        if at not in read:
            _arrow(picture, x, y + tall / 2, x, bottom + 24)
    for at, box in enumerate(boxes):
        x, y = middles[at]
        chars = int(wide / _CHAR_WIDTH)
        picture.add(
            "rect", x=x - wide / 2, y=y - tall / 2, width=wide, height=tall, rx=6, fill="white", stroke=RULED
        )
        lift = 7 if box.example else 0
        picture.text(shortened(box.title, chars), x, y + 4 - lift, fill=INK, font_size=12, font_weight="600")
        if box.example:
            picture.text(shortened(box.example, chars), x, y + 13, font_size=10)
    if example:
        caption = f"as in {shortened(example.model, 22)}: {''.join(example.inputs[:1])}"
        picture.text(shortened(caption, int(width / 5.4)), width / 2, height - 6, font_size=10)
    return str(picture)


def pattern_lines(rule: Rule, example: Case | None) -> list[str]:
    """A tree from each result down to what it reads."""
    boxes = _boxes(rule, example)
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


def _boxes(rule: Rule, example: Case | None) -> list[_Box]:
    pattern = rule.pattern
    parts = [_ops(part) for part in example.parts] if example else []
    if isinstance(pattern, AttentionPattern):
        titles: Sequence[str] = ("matmul", "softmax", "matmul")
    elif isinstance(pattern, MergePattern):
        titles = (pattern.first, pattern.second)
    else:
        makers = {name: at for at, step in enumerate(pattern.steps) for name in step.results}
        inputs: dict[str, str] = {}

        def source(operand: object) -> int | str:
            if not isinstance(operand, str):
                return format_number(float(str(operand)))
            if operand in makers:
                return makers[operand]
            return inputs.setdefault(operand, f"x{len(inputs)}") if operand[1:].isdecimal() else operand

        return [
            _Box(
                step.op,
                tuple(source(operand) for operand in step.operands if operand not in (ANYTHING, OMITTED)),
                parts[0] if len(pattern.steps) == 1 and parts and parts[0] != step.op else "",
            )
            for step in pattern.steps
        ]
    siblings = isinstance(pattern, MergePattern) and pattern.siblings
    # Siblings come in any order, so an example of two classes could stand under the wrong one.
    examples = parts if len(parts) >= len(titles) and not (siblings and titles[0] != titles[1]) else []
    return [
        _Box(title, (at - 1,) if at and not siblings else (), examples[at] if examples else "")
        for at, title in enumerate(titles)
    ]


def _ops(part: Sequence[str]) -> str:
    return ", ".join(op if n == 1 else f"{n} {op}" for op, n in Counter(part).items())


def _rows(boxes: Sequence[_Box]) -> list[list[int]]:
    depths: list[int] = []
    rows = defaultdict(list)
    for at, box in enumerate(boxes):
        depths.append(max((depths[s] + 1 for s in box.reads if isinstance(s, int)), default=0))
        rows[depths[at]].append(at)
    return [rows[depth] for depth in sorted(rows)]


def _arrow(picture: Picture, x1: float, y1: float, x2: float, y2: float, bow: float = 0) -> None:
    middle = (y1 + y2) / 2
    curve = f"M{x1:.1f} {y1:.1f}C{x1 + bow / 2:.1f} {middle:.1f} {x2 + bow / 2:.1f} {middle:.1f}"
    picture.add("path", d=f"{curve} {x2:.1f} {y2 - 4:.1f}", fill="none", stroke=FAINT)
    picture.add("path", d=f"M{x2:.1f} {y2:.1f}l-3.5 -6h7z", fill=FAINT)
