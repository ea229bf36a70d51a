"""An explanation as lines of at most 100 columns."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from fusemine.explain.explanation import Explanation, Row, count_of, share_of
from fusemine.explain.reasons import Step
from fusemine.terminal.console import count, printable

WIDTH = 100

_OPS_CHARS, _TYPE_CHARS = 28, 22
_BOTH_CHARS = _OPS_CHARS + 2 + _TYPE_CHARS
_WORTH_A_LINE = 0.01
_INDENT = " " * 8


def headline(explanation: Explanation) -> str:
    fused, replaced = explanation.fused, explanation.replaced
    about = "" if explanation.times.is_measured else "about "
    words = f"Fused: {count(count_of(fused), 'group')}, with {about}{share_of(fused):.0%} of the time."
    if replaced:
        ours = count(count_of(replaced), "op")
        words += f" Not fused, but our kernel: {ours}, with {share_of(replaced):.0%}."
    return words


def report_lines(explanation: Explanation, last: Sequence[Step], limit: int | None) -> Iterator[str]:
    """`last` are steps for the model as a whole."""
    yield from wrapped(headline(explanation))
    yield from wrapped(explanation.times.basis)
    steps: dict[Step, int] = {}
    for title, rows in ((title, rows) for title, rows in explanation.tables.items() if rows):
        yield f"\n{title}, costliest first ({share_of(rows):.0%} of the time):"
        has_types, unit = rows is explanation.unfused, "ms" * explanation.times.is_measured
        yield _line("share", unit, "count", "ops", "result" * has_types, "costliest at")
        for row in rows[:limit]:
            time_ms, number = explanation.time_ms(row.share), f"{len(row.kernels):,}"
            time = "" if time_ms is None else f"{time_ms:,.{2 if time_ms < 100 else 0}f}"
            yield _line(f"{row.share:.1%}", time, number, row.ops, row.type * has_types, row.first.at)
            yield from wrapped(_remark(row, steps), _INDENT)
        if limit and (rest := rows[limit:]):
            yield f"{share_of(rest):6.1%}  in {count(len(rest), 'more row')}, which --all shows"
    left = 1 - share_of([*explanation.fused, *explanation.unfused])
    if explanation.times.is_measured and explanation.times.total_us and left >= _WORTH_A_LINE:
        yield f"\nThe other {left:.0%} is in views, such as Reshape, and in ops that read only constants."
    for step in last:
        steps.setdefault(step, len(steps) + 1)
    yield from ["\nNext:"] * bool(steps)
    for step, mark in steps.items():
        yield from _command(f"[{mark}] ", explanation.command(step))
        yield from wrapped(step.purpose, _INDENT)


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _remark(row: Row, steps: dict[Step, int]) -> str:
    """Numbers the steps as they come up."""
    if reason := row.first.reason:
        ours = "our kernel; " * bool(row.first.group)
        return f"{ours}{reason.kind}: {reason.text} [{steps.setdefault(reason.step, len(steps) + 1)}]"
    first, *others = row.rules
    return f"by {first}" + f" and {count(len(others), 'more rule')}" * bool(others)


def _line(share: str, time: str, number: str, ops: str, result: str, at: str) -> str:
    ops, result, at = (" ".join(printable(cell).split()) for cell in (ops, result, at))
    middle = f"{_cut(ops, _OPS_CHARS)}  {_cut(result, _TYPE_CHARS)}" if result else _cut(ops, _BOTH_CHARS)
    start = f"{share:>6}  {time:>7}  {number:>5}  {middle}  "
    room = WIDTH - len(start)
    # The end of a name tells most.
    return start + (at if len(at) <= room else f"...{at[3 - room :]}")


def _cut(text: str, chars: int) -> str:
    return text.ljust(chars) if len(text) <= chars else f"{text[: chars - 3]}..."


def _command(start: str, command: str) -> Iterator[str]:
    """It goes on over several lines as a shell's does. A word is never cut."""
    line = start
    words = shlex.split(command)
    if "--workspace" in words[-2:-1]:
        words[-2:] = ["=".join(words[-2:])]
    for word in map(shlex.quote, words):
        if len(line) + len(word) + 2 > WIDTH and line != start:
            yield f"{line}\\"
            line = " " * len(start)
        line += f"{word} "
    yield line.rstrip()
