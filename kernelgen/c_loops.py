"""The loops of a scheduled stage, as C: tasks, scalar loops and vector loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from kernelgen.expressions import Writer, render_dim
from kernelgen.indices import Var
from opgraph.dims import Dim

Span = tuple[str, str]


@dataclass(frozen=True)
class Lanes:
    """What the lanes hold in the code being written. With no variable, they are all alike."""

    var: Var | None = None
    count: str = ""
    """How many are in use, or "" for all."""


@dataclass(frozen=True)
class Loops:
    out: Writer
    blocks: Mapping[Var, int]
    lanes: int

    @contextmanager
    def tasks(self) -> Iterator[None]:
        """Loop over this call's share of the tasks, and find each one's block of every shared variable."""
        counts = [_ceil_div(var.extent, steps) for var, steps in self.blocks.items()]
        self.out.line(f"const int64_t tasks = {' * '.join(['(int64_t)1', *counts])};")
        self.out.line("const int64_t first = tasks * part / parts, end = tasks * (part + 1) / parts;")
        with self.out.block("for (int64_t task = first; task < end; task++)"):
            for at, (var, steps) in enumerate(self.blocks.items()):
                number = " / ".join(["task", *counts[at + 1 :]]) + (f" % {counts[at]}" if at else "")
                if steps == 1:
                    self.out.line(f"const int64_t {var.name} = {number};")
                    continue
                start, stop = self.span(var)
                end = f"{start} + {steps}"
                if not isinstance(var.extent, int) or var.extent % steps:
                    end = f"fm_least({end}, {var.extent})"
                self.out.line(f"const int64_t {start} = {number} * {steps}, {stop} = {end};")
            yield

    def span(self, var: Var) -> Span:
        return (
            (f"{var.name}_start", f"{var.name}_stop") if var in self.blocks else ("0", render_dim(var.extent))
        )

    def length(self, var: Var) -> str:
        return "{1} - {0}".format(*self.span(var)).removesuffix(" - 0")

    def steps_taken(self, var: Var) -> str:
        return f"({var.name} - {var.name}_start)" if var in self.blocks else var.name

    def most_steps(self, var: Var) -> int:
        steps = self.blocks.get(var, var.extent)
        assert isinstance(steps, int), "a schedule bounds every loop that it gives scratch to"
        return steps

    @contextmanager
    def scalar(self, var: Var) -> Iterator[None]:
        start, stop = self.span(var)
        head = f"for (int64_t {var.name} = {start}; {var.name} < {stop}; {var.name}++)"
        with self.out.block("" if self.blocks.get(var) == 1 else head):
            yield

    def vector(
        self, var: Var, body: Callable[[Lanes], None], unroll: int = 1, span: Span | None = None
    ) -> None:
        """Whole vectors, and then what is left. Every span starts at a whole number of vectors."""
        (start, stop), name = span or self.span(var), var.name
        left = var.extent % self.lanes if isinstance(var.extent, int) else None
        if left is not None and start == "0":
            whole_stop, count = str(var.extent - left), str(left)
        else:
            count = f"{stop} % {self.lanes}"
            whole_stop = stop if left == 0 else f"{stop} - {count}"
        if whole_stop != "0":
            with self._strides(name, start, whole_stop, unroll):
                body(Lanes(var))
        if left != 0:
            with self.out.block("" if count == str(left) else f"if ({count})"):
                self.out.line(f"const int64_t {name} = {whole_stop}, left = {left or count};")
                body(Lanes(var, "left"))

    def overlapping(self, var: Var, body: Callable[[Lanes], None], unroll: int) -> None:
        """For a body that may run twice on an element: the last vector backs up, and so needs no mask."""
        extent = var.extent
        if (
            var in self.blocks
            or not isinstance(extent, int)
            or extent < self.lanes
            or extent % self.lanes == 0
        ):
            self.vector(var, body, unroll)
            return
        with self._strides("step", "0", str(extent), unroll):
            self.out.line(f"const int64_t {var.name} = fm_least(step, {extent - self.lanes});")
            body(Lanes(var))

    @contextmanager
    def _strides(self, name: str, start: str, stop: str, unroll: int) -> Iterator[None]:
        if unroll > 1:
            self.out.line(f"#pragma GCC unroll {unroll}")
        with self.out.block(f"for (int64_t {name} = {start}; {name} < {stop}; {name} += {self.lanes})"):
            yield


def _ceil_div(extent: Dim, steps: int) -> str:
    if isinstance(extent, int):
        return str(-(-extent // steps))
    return f"({extent})" if steps == 1 else f"(({extent} + {steps - 1}) / {steps})"
