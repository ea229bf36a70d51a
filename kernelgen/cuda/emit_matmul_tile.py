"""Writes a block's matrix product: panels of the operands in shared memory, and totals in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from kernelgen.cuda.accumulators import TeamPass
from kernelgen.cuda.emit_element import CudaWriter
from kernelgen.cuda.flatten_loops import Count, Sweep, ceil_div, count_of, groups_of
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, operands_first
from opgraph.ops.dims import Dim, exact_quotient, product, size_of

TILE_THREADS = 256
"""As in matmul.h."""
POOL_FLOATS = 11 << 10
"""The most shared memory for products. The rest of a block's 48 KB is for the reductions of other stages."""

_SPARE_FLOATS = 4
_WIDEST = 4
_SHORTEST_LINE = 8
"""So many neighbouring floats fill a 32-byte sector."""


@dataclass(frozen=True)
class Side:
    """Loops counted flat, and cut into tiles. The current one starts at the variable `{name}_first`."""

    name: str
    loops: tuple[Var, ...]
    size: int

    @property
    def extent(self) -> Dim:
        return product(loop.extent for loop in self.loops)

    @property
    def first(self) -> str:
        return f"{self.name}_first"

    @property
    def tiles(self) -> Count:
        return groups_of(self.size, count_of(self.extent))

    def tiles_at(self, sizes: Mapping[str, int]) -> int:
        return max(1, ceil_div(size_of(self.extent, sizes), self.size))

    def sweep(self, accesses: Sequence[Access], widest: int, cuts: Sequence[Dim] = ()) -> Sweep:
        """The widest vectors that some access moves whole, and that cross no end of a loop and no cut."""
        width = min(widest, _WIDEST, self.size) if self.loops else 1
        while width > 1:
            sweep = Sweep(self.loops, width)
            fits = all(exact_quotient(at, width) is not None for at in (self.loops[-1].extent, *cuts))
            if fits and any(map(sweep.moves_whole, accesses)):
                return sweep
            width //= 2
        return Sweep(self.loops)


@dataclass(frozen=True)
class Piece:
    """An operand's value, where each of some loops lies between a start and a stop."""

    value: Expr
    spans: Mapping[Var, tuple[Dim, Dim]] = field(default_factory=dict)


@dataclass(frozen=True)
class Panel:
    """An operand that is computed from the inputs. Beyond its ends it is zero."""

    pieces: tuple[Piece, ...]
    side: Side
    depth: Side
    barrier: ClassVar[str] = "__syncthreads();"
    """After it, the whole block may read what was committed."""

    @property
    def floats(self) -> int:
        return pitch(self.side) * self.depth.size

    @property
    def loads(self) -> list[Access]:
        return loads_under([piece.value for piece in self.pieces])

    @property
    def along_depth(self) -> bool:
        """Whether neighbours in global memory are neighbours in depth."""
        main = max((x.index for x in self.loads), key=lambda index: len(index.vars), default=Index())
        shortest = min(_SHORTEST_LINE, _line_at_most(self.depth.loops))
        return _line(self.side.loops, main) == 1 and _line(self.depth.loops, main) >= shortest

    def at(self, address: str) -> str:
        """The panel in shared memory, as a tile's `multiply` takes it."""
        return address

    def fetch(self, out: CudaWriter, name: str, address: str, masks: Sequence[str] = ()) -> None:
        """Declares `name`, and fills it with this thread's share of the current tile, bound for `address`."""
        fast = self.depth if self.along_depth else self.side
        cuts = [at for piece in self.pieces for var in fast.loops[-1:] for at in piece.spans.get(var, ())]
        sweep = fast.sweep(self.loads, _WIDEST, cuts)
        with (
            self._each_vector(out, name, sweep.width) as offsets,
            inside(out, offsets, sweep, [*masks, f"{name}.has(step)"]),
        ):
            for piece in self.pieces:
                place = f"{name}.at[step][{'e' if sweep.var else 0}]"
                with out.only_if(within(piece.spans)):
                    out.elements(TeamPass((), (), (), saves=(piece.value,)), sweep, {piece.value: place})

    def commit(self, out: CudaWriter, name: str, address: str, masks: Sequence[str] = ()) -> None:
        out.guarded(masks, f"{name}.commit({address});")

    @contextmanager
    def _each_vector(self, out: CudaWriter, name: str, width: int) -> Iterator[Mapping[Side, str]]:
        """Declares `name`. Gives the offsets in their tiles of the thread's vector number `step`."""
        out.line(f"Panel<{self._template_arguments(width)}> {name};")
        with _each(out, "step", f"{name}.STEPS"):
            yield {self.side: f"{name}.side(step)", self.depth: f"{name}.depth(step)"}

    def _template_arguments(self, width: int) -> str:
        return f"{self.side.size}, {self.depth.size}, {width}, {str(self.along_depth).lower()}"


@dataclass(frozen=True)
class Tile:
    """A block's totals. Each thread has `own_rows` x `own_columns` of them."""

    rows: Side
    columns: Side
    own_rows: int
    own_columns: int

    @property
    def slices(self) -> int:
        return TILE_THREADS * self.own_rows * self.own_columns // (self.rows.size * self.columns.size)

    @property
    def neighbours(self) -> int:
        """The most of a thread's columns that may lie side by side."""
        return self.own_columns

    def declare(self, out: CudaWriter, name: str) -> None:
        out.line(f"Tile<{self.rows.size}, {self.columns.size}, {self.own_rows}, {self.own_columns}> {name};")

    def visit(
        self, out: CudaWriter, name: str, work: TeamPass, places: Mapping[Expr, str], otherwise: str = ""
    ) -> None:
        """Does `work` at each element of the tile `name` that lies inside its loops, and `otherwise` beyond.

        In `otherwise` and `places`, `{}` stands for the element's subscripts, and `i` is its row.
        """
        loads = [expr.detail for expr in work.computed if expr.op == "load" and expr not in work.restores]
        sweep = self.columns.sweep([*loads, *(store.access for store in work.stores)], self.neighbours)
        subscripts = f"[i][j * {sweep.width} + e]" if sweep.var else "[i][j]"
        offsets = {self.rows: f"{name}.row(i)", self.columns: f"{name}.column(j * {sweep.width})"}
        masks = [f"{name}.slice() == 0"] * (self.slices > 1)
        with _each(out, "i", self.own_rows), _each(out, "j", self.own_columns // sweep.width):
            with inside(out, offsets, sweep, masks) as is_masked:
                out.elements(work, sweep, {expr: text.format(subscripts) for expr, text in places.items()})
            if otherwise and is_masked:
                with out.block("else"), out.unrolled("e", sweep.width):
                    out.line(otherwise.format(subscripts))


def pitch(side: Side) -> int:
    return side.size + _SPARE_FLOATS


def loads_under(roots: Sequence[Expr]) -> list[Access]:
    return [expr.detail for expr in operands_first(roots) if expr.op == "load"]


def enter_block(out: CudaWriter, batch: Sequence[Var], sides: Sequence[Side]) -> None:
    """Declares the batch's loops, and where each side's tile starts, from `block`."""
    out.unflatten(
        "block",
        [*(var.name for var in batch), *(side.first for side in sides)],
        [*(count_of(var.extent) for var in batch), *(side.tiles for side in sides)],
        [*(1 for _ in batch), *(side.size for side in sides)],
    )


def accumulate(
    out: CudaWriter,
    tile: str,
    left: Panel | Callable[[str], str],
    right: Panel,
    span: tuple[str, str] | None = None,
) -> None:
    """Adds a product to `tile`, over the whole depth or from a start to a stop.

    A left side that is in shared memory already is a function, which gives it from a depth on.
    Each panel has two places at the start of the pool: one is multiplied while the other is fetched.
    A barrier comes before the first read of shared memory, and after the last.
    """
    depth = right.depth
    start, stop = span or ("0", str(count_of(depth.extent)))
    panels = {"right": right} | ({"left": left} if isinstance(left, Panel) else {})
    offsets = {"right": "", "left": f" + {right.floats}"}
    floats = sum(panel.floats for panel in panels.values())
    head = f"{out.index_type} {depth.first} = {start}, turn = 0; {depth.first} < {stop} + {depth.size}"
    out.line("#pragma unroll 1")
    with out.block(f"for ({head}; {depth.first} += {depth.size}, turn ^= 1)"):
        out.line(f"const bool more = {depth.first} < {stop};")
        out.line(f"float *const next = pool + turn * {floats}, *const ready = pool + (turn ^ 1) * {floats};")
        for name, panel in panels.items():
            panel.fetch(out, name, f"next{offsets[name]}", ["more"])
        done = f"({depth.first} - {depth.size})"
        source = left.at(f"ready{offsets['left']}") if isinstance(left, Panel) else left(done)
        product = f"{tile}.multiply<{depth.size}>({source}, {right.at('ready')});"
        out.guarded([f"{depth.first} > {start}"], product)
        for name, panel in panels.items():
            panel.commit(out, name, f"next{offsets[name]}", ["more"])
        out.line(right.barrier)


@contextmanager
def _each(out: CudaWriter, name: str, count: Count) -> Iterator[None]:
    with out.block(f"FM_UNROLLED({name}, {count})"):
        yield


@contextmanager
def inside(
    out: CudaWriter, offsets: Mapping[Side, str], vectors: Sweep, masks: Sequence[str]
) -> Iterator[bool]:
    """A scope with the sides' loops at these offsets in their tiles. Tells whether a thread can miss it."""
    masks = list(masks)
    for side, offset in offsets.items():
        out.index(f"{side.name}_at", f"{side.first} + {offset}")
        if exact_quotient(side.extent, side.size) is None:
            masks.append(f"{side.name}_at < {count_of(side.extent)}")
    with out.only_if(masks):
        for side in offsets:
            sweep = vectors if vectors.loops == side.loops else Sweep(side.loops)
            out.enter(sweep, f"{side.name}_at" + f" / {sweep.width}" * (sweep.width > 1))
        yield bool(masks)


def within(spans: Mapping[Var, tuple[Dim, Dim]]) -> list[str]:
    masks = [f"{var.name} >= {count_of(start)}" for var, (start, _) in spans.items() if start != 0]
    return masks + [
        f"{var.name} < {count_of(stop)}" for var, (_, stop) in spans.items() if stop != var.extent
    ]


def _line(loops: Sequence[Var], index: Index) -> float:
    """How many neighbouring elements `index` reads as the loops are counted flat."""
    length: Dim = 1
    for loop in reversed(loops):
        if index.stride(loop) != length:
            break
        length *= loop.extent
    return length if isinstance(length, int) else math.inf


def _line_at_most(loops: Sequence[Var]) -> float:
    extent = product(loop.extent for loop in loops)
    return max(2, extent) if isinstance(extent, int) else math.inf
