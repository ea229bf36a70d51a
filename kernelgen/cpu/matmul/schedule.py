"""A nest's contractions in sets of siblings, each set with its operands and its blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen.cpu.loops.schedule import guess
from kernelgen.cpu.matmul.operands import Left, Packed, fixed, left_in_place, left_staged, merged, packed
from kernelgen.cpu.matmul.tiling import (
    SHALLOW,
    Tile,
    best_tile,
    block_depth,
    block_rows,
    count,
    is_weight,
    oriented,
)
from kernelgen.cpu.matmul.winograd import SQUARED_ROWS, Squares, squares_of
from kernelgen.ir.contraction import Contraction, Loops, Product, contraction_of, indices_in
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Expr, Nest, Stage, operands_first
from kernelgen.ir.packing import Packing
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, product, symbol
from opgraph.ops.tensors import TensorType

_WORTH_STAGING = 64
"""With this many columns, a left operand whose rows lie scattered is copied before it is read."""
_ANY_HEIGHT = 240


@dataclass(frozen=True)
class Rows:
    """The m loops, as the left operands have them. A block is some steps of one loop, and all inside it."""

    outer: Loops
    blocked: Var
    inner: Loops
    steps: int
    """Of `blocked`, in every block but the last. With a run-time extent, the most that any block takes."""
    unit: int
    """`steps` is a multiple of this."""

    @property
    def per_step(self) -> Dim:
        return product(loop.extent for loop in self.inner)

    @property
    def most(self) -> Dim:
        return self.steps * self.per_step

    @property
    def block(self) -> Var:
        """The loop through one block."""
        return Var(self.blocked.name, self.steps)

    @property
    def counts(self) -> set[int] | None:
        """How many rows the blocks have, if that is known."""
        extent, per_step = self.blocked.extent, self.per_step
        if isinstance(extent, int) and isinstance(per_step, int):
            return {self.steps * per_step, (extent % self.steps or self.steps) * per_step}
        return None


@dataclass(frozen=True)
class Factors:
    """One product of a sibling."""

    total: Expr
    left: Left
    right: Packed | Expr
    """An expression is copied into panels at run time."""
    block_depth: int

    @property
    def is_one_block(self) -> bool:
        return isinstance(self.left.depth, int) and self.left.depth <= self.block_depth


@dataclass(frozen=True)
class Sibling:
    contraction: Contraction
    products: tuple[Factors, ...]

    @property
    def columns(self) -> Dim:
        return product(loop.extent for loop in self.contraction.n)


@dataclass(frozen=True)
class Siblings:
    """Contractions with the same left operands. Their batch, m and k agree when they are counted flat."""

    batch: Loops
    rows: Rows
    lefts: tuple[Left, ...]
    tile: Tile
    members: tuple[Sibling, ...]
    squares: Squares | None = None
    """Set for a convolution that takes Winograd's shortcut."""


@dataclass(frozen=True)
class Plan:
    siblings: tuple[Siblings, ...]
    stages: tuple[Stage, ...]
    """Those that are left to the ordinary schedules."""
    packings: Mapping[str, Packing]


def plan_contractions(nest: Nest, lanes: int, read_elsewhere: Iterable[str] = ()) -> Plan:
    """A weight is packed if every read of it wants the same panels. Else it is tried widened, then left."""
    widened = dict.fromkeys(sorted(nest.group.constants - set(read_elsewhere)), False)
    while True:
        sets: dict[Hashable, list[Contraction]] = defaultdict(list)
        stages = []
        for stage in nest.stages:
            if (found := contraction_of(stage)) and (found := oriented(found, widened, lanes)):
                sets[_left_sides(found)].append(found)
            else:
                stages.append(stage)
        siblings = [_siblings(members, nest.group.types, widened, lanes) for members in sets.values()]
        wishes = _wishes(siblings, stages)
        clashes = [name for name in widened if None in wishes[name] or len(wishes[name]) > 1]
        if not clashes:
            packings = {name: packing for name in widened for packing in wishes[name] if packing}
            return Plan(tuple(siblings), tuple(stages), packings)
        widened = {
            n: n in clashes or is_wide for n, is_wide in widened.items() if not (is_wide and n in clashes)
        }


def _wishes(siblings: list[Siblings], stages: list[Stage]) -> dict[str, set[Packing | None]]:
    """How each input is read: through a packing, or, for None, as it is."""
    wishes: dict[str, set[Packing | None]] = defaultdict(set)
    roots = [root for stage in stages for one in stage.passes for root in one.roots]
    for member in (member for each in siblings for member in each.members):
        roots += [store.value for store in member.contraction.stores]
        roots += [one.left for one in member.contraction.products]
        for right in (one.right for one in member.products):
            if isinstance(right, Packed):
                wishes[right.buffer].add(right.packing)
            else:
                roots.append(right)
    for expr in operands_first(roots):
        if expr.op == "load":
            wishes[expr.detail.buffer].add(None)
    return wishes


def _left_sides(contraction: Contraction) -> tuple[Loops, Loops, tuple[tuple[Expr, Loops], ...]]:
    """The batch, m, and each product's left side with its k, in loops that no epilogue has split."""
    indices = indices_in([one.left for one in contraction.products])
    batch, batch_values = merged(contraction.batch, indices, "b")
    m, m_values = merged(contraction.m, indices, "m")
    return (
        batch,
        m,
        tuple((substituted(one.left, batch_values | m_values), one.k) for one in contraction.products),
    )


def _siblings(
    members: Sequence[Contraction], types: Mapping[str, TensorType], widened: Mapping[str, bool], lanes: int
) -> Siblings:
    batch, m, sides = _left_sides(members[0])
    columns = [count(member.n) for member in members]
    distinct = list(dict.fromkeys(sides))
    all_columns = sum(columns) * len(sides) // len(distinct)
    depth = sum(count(k) for _, k in distinct)
    rows = _rows(m, block_rows(depth, all_columns, lanes), lanes)
    lefts = {side: _left(*side, batch, rows, all_columns, f"staged{at}") for at, side in enumerate(distinct)}
    # Blocks of a run-time extent come in every height.
    height = rows.steps * count(rows.inner)
    tile = best_tile(height if rows.counts else _ANY_HEIGHT, columns, lanes, depth <= SHALLOW)

    def factors(member: Contraction, one: Product, left: Left) -> Factors:
        right = None
        if is_weight(one.right, widened):
            name = one.right.detail.buffer
            right = packed(one.right, types[name], left.k, member.n, tile.width, widened[name])
        steps = block_depth(left, height if rows.counts else height // 2, tile)
        return Factors(one.total, left, right or one.right, steps)

    siblings = [
        Sibling(
            member,
            tuple(
                factors(member, one, lefts[side]) for one, side in zip(member.products, sides, strict=True)
            ),
        )
        for member in members
    ]
    plain = Siblings(batch, rows, tuple(lefts.values()), tile, tuple(siblings))
    return _in_squares(plain, m, types, widened) or plain


def _in_squares(
    plain: Siblings, m: Loops, types: Mapping[str, TensorType], widened: Mapping[str, bool]
) -> Siblings | None:
    member, lanes = plain.members[0], plain.tile.lanes
    if len(plain.members) > 1 or len(member.products) > 1 or len(m) < 2:
        return None
    [one], [(value, k)] = member.contraction.products, _left_sides(member.contraction)[2]
    if not isinstance(member.products[0].right, Packed) or one.right.detail.dtype != "f32":
        return None
    rows = _rows(m, max(SQUARED_ROWS, 2 * guess(m[-1].extent)), lanes, pairs=True)
    left = _staged(_in_block(value, plain.batch, rows), k, rows, "staged0")
    if not (squares := squares_of(left, (rows.block, *rows.inner), count(member.contraction.n), lanes)):
        return None
    tile, name = best_tile(guess(squares.most), [count(member.contraction.n)], lanes), one.right.detail.buffer
    if not (right := packed(one.right, types[name], left.k, member.contraction.n, tile.width, widened[name])):
        return None
    member = replace(member, products=(Factors(one.total, left, right, count(k)),))
    return Siblings(plain.batch, rows, (left,), tile, (member,), squares)


def _rows(m: Loops, most: int, lanes: int, pairs: bool = False) -> Rows:
    """With `pairs`, a block of an image has an even number of its lines."""
    at = next(at for at in range(len(m)) if count(m[at + 1 :]) <= most)
    extent, steps = m[at].extent, most // count(m[at + 1 :])
    unit = {0: lanes, 1: 2 if pairs else 1}.get(len(m[at + 1 :]), 1)
    steps -= steps % unit
    if isinstance(extent, int):
        blocks = -(-extent // steps)
        steps = min(-(-extent // (blocks * unit)) * unit, extent)
    return Rows(m[:at], m[at], m[at + 1 :], steps, unit)


def _in_block(value: Expr, batch: Loops, rows: Rows) -> Expr:
    start = Index.of(rows.block) + symbol("block_start")
    return substituted(value, fixed((*batch, *rows.outer)) | {rows.blocked: start})


def _left(value: Expr, k: Loops, batch: Loops, rows: Rows, columns: int, buffer: str) -> Left:
    value = _in_block(value, batch, rows)
    in_place = left_in_place(value, k)
    if in_place and (columns < _WORTH_STAGING or not in_place.is_scattered):
        return in_place
    return _staged(value, k, rows, buffer)


def _staged(value: Expr, k: Loops, rows: Rows, buffer: str) -> Left:
    is_even = rows.counts is not None and len(rows.counts) == 1
    counted = {} if is_even else {rows.block: replace(rows.block, extent=symbol("block_steps"))}
    return left_staged(value, (rows.block, *rows.inner), k, buffer, counted)
