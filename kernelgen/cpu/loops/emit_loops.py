"""The loops of a scheduled stage, as C: tasks, scalar loops and vector loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kernelgen.cpu.loops.positions import Positions
from kernelgen.ir.indices import Index, Lookup, Var
from kernelgen.ir.loop_nest import Access, Expr
from kernelgen.ir.render import Writer, render_dim
from opgraph.ops.dims import Dim, product, size_of, symbol

TASK_SIZE = 4096
"""In elements."""

Span = tuple[str, str]


@dataclass(frozen=True)
class Lanes:
    """What the lanes hold in the code being written. With no variable, they are all alike."""

    var: Var | None = None
    count: str = ""
    """How many are in use, or "" for all."""


@dataclass(frozen=True)
class Share:
    """A stage's place among the others of its kernel."""

    turn: int = 0
    """Stages too small to divide go to the parts in turn."""
    slots: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """If equal stages run as copies of this one: the buffers that differ, with their places in `buffers`."""

    @property
    def copies(self) -> int:
        return max(map(len, self.slots.values()), default=1)

    def is_common(self, expr: Expr) -> bool:
        """Whether it is the same in every copy, given that its operands are."""
        return self.slots.keys().isdisjoint(_buffers(expr.detail))


@dataclass(frozen=True)
class Loops:
    out: Writer
    blocks: Mapping[Var, int]
    lanes: int
    share: Share = Share()
    weights: Mapping[Var, Dim] = field(default_factory=dict)
    """The elements in a step, where only run time knows. A task then takes as many steps as fill it."""
    spread: Var | None = None

    @contextmanager
    def tasks(self, prepare: Callable[[Callable[[Expr], bool]], None] | None = None) -> Iterator[None]:
        """Loop over this call's share of the tasks, and find each one's block of every shared variable.

        `prepare` writes what all the tasks need. It is given a test for what all the copies have in common.
        """
        out, share = self.out, self.share
        steps = {var: self._steps(var) for var in self.blocks}
        numbers = [Var("copy", share.copies), *(self._numbered(var, steps[var]) for var in self.blocks)]
        part = f"((part + {share.turn}) % parts)" if share.turn else "part"
        out.line(f"const int64_t tasks = {product(number.extent for number in numbers)};")
        out.line(f"const int64_t first = tasks * {part} / parts, end = tasks * ({part} + 1) / parts;")
        with ExitStack() as stack:
            if prepare:
                stack.enter_context(out.block("if (first < end)"))
                prepare(share.is_common)
            positions = Positions(out, numbers if share.slots else numbers[1:])
            stack.enter_context(out.block("for (int64_t task = first; task < end; task++)"))
            positions.write("task")
            self._choose_copy("copy")
            for var, number in zip(self.blocks, numbers[1:], strict=True):
                if (size := steps[var]) != 1:
                    start, stop = self.span(var)
                    end = f"{start} + {size}"
                    if not (isinstance(var.extent, int) and isinstance(size, int)) or var.extent % size:
                        end = f"fm_least({end}, {var.extent})"
                    out.line(f"const int64_t {start} = {number.name} * {size}, {stop} = {end};")
            yield

    def _steps(self, var: Var) -> Dim:
        if var == self.spread:
            text = f"fm_least((({var.extent} - 1) / (16 * parts) + 1) * 16, {self.blocks[var]})"
        elif var in self.weights:
            text = f"fm_fitting({TASK_SIZE}, {self.weights[var]}, {self.blocks[var]})"
        else:
            return self.blocks[var]
        self.out.line(f"const int64_t {fitted_steps(var)} = {text};")
        return fitted_steps(var)

    def _numbered(self, var: Var, steps: Dim) -> Var:
        """The loop over the blocks of `var`."""
        if steps == 1:
            return var
        if isinstance(var.extent, int) and isinstance(steps, int):
            return Var(f"{var.name}_task", -(-var.extent // steps))
        self.out.line(f"const int64_t {var.name}_tasks = fm_ceil_div({var.extent}, {steps});")
        return Var(f"{var.name}_task", symbol(f"{var.name}_tasks"))

    def _choose_copy(self, copy: str) -> None:
        for name, slots in self.share.slots.items():
            self.out.line(f"static const int32_t {name}_slots[] = {{{', '.join(map(str, slots))}}};")
            self.out.line(f"__typeof__({name}) {name} = buffers[{name}_slots[{copy}]];")

    def span(self, var: Var) -> Span:
        if var not in self.blocks:
            return "0", render_dim(var.extent)
        return (
            (var.name, f"({var.name} + 1)")
            if self.blocks[var] == 1
            else (f"{var.name}_start", f"{var.name}_stop")
        )

    def length(self, var: Var) -> str:
        return "{1} - {0}".format(*self.span(var)).removesuffix(" - 0")

    def steps_taken(self, var: Var) -> str:
        return f"({var.name} - {self.span(var)[0]})" if var in self.blocks else var.name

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

    @contextmanager
    def pieces(self, var: Var) -> Iterator[None]:
        """Each block of `var` in turn, within one task."""
        (start, stop), steps, extent = self.span(var), self.blocks[var], render_dim(var.extent)
        with self.out.block(f"for (int64_t {start} = 0; {start} < {extent}; {start} += {steps})"):
            self.out.line(f"const int64_t {stop} = fm_least({start} + {steps}, {extent});")
            yield

    @contextmanager
    def strips(self, var: Var, span: int) -> Iterator[None]:
        """`var`, of fixed extent, at the start of each strip. The last backs up."""
        (start, stop), name, extent = self.span(var), var.name, size_of(var.extent, {})
        if self.blocks.get(var) == 1:
            yield
            return
        backs_up = extent % span
        counter = f"{name}_strip" if backs_up else name
        with self.out.block(f"for (int64_t {counter} = {start}; {counter} < {stop}; {counter} += {span})"):
            if backs_up:
                self.out.line(f"const int64_t {name} = fm_least({counter}, {extent - span});")
            yield

    def vector(
        self, var: Var, body: Callable[[Lanes], None], unroll: int = 1, span: Span | None = None
    ) -> None:
        """Whole vectors, and then what is left. A span of fixed length is a whole number of vectors."""
        (start, stop), name = span or self.span(var), var.name
        left = var.extent % self.lanes if isinstance(var.extent, int) and var not in self.weights else None
        if left is not None and start == "0":
            whole_stop, count = str(var.extent - left), str(left)
        else:
            count = f"(int64_t)((uint64_t)({stop} - {start}) % {self.lanes})"
            whole_stop = stop if left == 0 else f"{stop} - {count}"
        if left is None and unroll > 1:
            start, unroll = self._whole_groups(var, body, unroll, (start, whole_stop)), 1
        if whole_stop != "0":
            with self._strides(name, start, whole_stop, unroll):
                body(Lanes(var))
        if left != 0:
            with self.out.block("" if count == str(left) else f"if ({count})"):
                self.out.line(f"const int64_t {name} = {whole_stop}, left = {left or count};")
                body(Lanes(var, "left"))

    def _whole_groups(self, var: Var, body: Callable[[Lanes], None], vectors: int, span: Span) -> str:
        """Unrolls a loop of run-time length, without the compiler's ladder of tests. Gives where it ended."""
        group, size = self.out.fresh("group"), vectors * self.lanes
        self.out.line(f"int64_t {group} = {span[0]};")
        head = f"for (; {group} + {size} <= {span[1]}; {group} += {size})"
        with self.out.block(head), self._strides("step", "0", str(size), vectors):
            self.out.line(f"const int64_t {var.name} = {group} + step;")
            body(Lanes(var))
        return group

    def overlapping(self, var: Var, body: Callable[[Lanes], None], unroll: int) -> None:
        """For a body that may run twice on an element: the last vector backs up, and so needs no mask."""
        (start, stop), extent = self.span(var), var.extent
        if isinstance(extent, int):
            if var in self.blocks or extent < self.lanes or extent % self.lanes == 0:
                self.vector(var, body, unroll)
                return
            with self._strides("step", "0", str(extent), unroll):
                self.out.line(f"const int64_t {var.name} = fm_least(step, {extent - self.lanes});")
                body(Lanes(var))
            return
        with (
            self.out.block(f"if (FM_LIKELY({self.length(var)} >= {self.lanes}))"),
            self._strides("step", start, stop, unroll),
        ):
            self.out.line(f"const int64_t {var.name} = fm_least(step, {stop} - {self.lanes});")
            body(Lanes(var))
        with self.out.block(f"else if ({self.length(var)} > 0)"):
            self.out.line(f"const int64_t {var.name} = {start}, left = {self.length(var)};")
            body(Lanes(var, "left"))

    @contextmanager
    def _strides(self, name: str, start: str, stop: str, unroll: int) -> Iterator[None]:
        if unroll > 1:
            self.out.line(f"#pragma GCC unroll {unroll}")
        with self.out.block(f"for (int64_t {name} = {start}; {name} < {stop}; {name} += {self.lanes})"):
            yield


def fitted_steps(var: Var) -> Dim:
    """Those of a task, where they are chosen at run time."""
    return symbol(f"{var.name}_most")


def _buffers(detail: object) -> Iterator[str]:
    if isinstance(detail, Access | Lookup):
        yield detail.buffer
        yield from _buffers(detail.index)
    elif isinstance(detail, Index):
        for atom, _ in detail.terms:
            yield from _buffers(atom if isinstance(atom, Var | Lookup) else atom.index)
