"""A nest's contractions in sets of siblings, each set with its operands and its blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen.cpu.matmul.operands import Left, Packed, fixed, left_in_place, left_staged, merged, packed
from kernelgen.cpu.matmul.rows import Rows, rows_of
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
from kernelgen.ir.loop_nest import Expr, Nest, Stage, operands_first
from kernelgen.ir.packing import Packing
from kernelgen.ir.substitute import substituted
from opgraph.ops.dims import Dim, product
from opgraph.ops.tensors import TensorType

_WORTH_STAGING = 64
"""With this many columns, a left operand whose rows lie scattered is copied before it is read."""
_ANY_HEIGHT = 240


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
    rows = rows_of(m, block_rows(depth, all_columns, lanes), lanes)
    lefts = {side: _left(*side, batch, rows, all_columns, f"staged{at}") for at, side in enumerate(distinct)}
    # Blocks of a run-time extent come in every height.
    height = rows.height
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
    rows = rows_of(m, SQUARED_ROWS, lanes, pairs=True)
    left = left_staged(_in_block(value, plain.batch, rows), rows.cuts, k, "staged0")
    if not (squares := squares_of(left, rows.cuts, count(member.contraction.n), lanes)):
        return None
    most = squares.most if isinstance(squares.most, int) else _ANY_HEIGHT
    tile, name = best_tile(most, [count(member.contraction.n)], lanes), one.right.detail.buffer
    if not (right := packed(one.right, types[name], left.k, member.contraction.n, tile.width, widened[name])):
        return None
    member = replace(member, products=(Factors(one.total, left, right, count(k)),))
    return Siblings(plain.batch, rows, (left,), tile, (member,), squares)


def _in_block(value: Expr, batch: Loops, rows: Rows) -> Expr:
    return substituted(value, fixed(batch) | rows.in_block)


def _left(value: Expr, k: Loops, batch: Loops, rows: Rows, columns: int, buffer: str) -> Left:
    value = _in_block(value, batch, rows)
    in_place = left_in_place(value, k)
    if in_place and (columns < _WORTH_STAGING or not in_place.is_scattered):
        return in_place
    return left_staged(value, rows.cuts, k, buffer)
