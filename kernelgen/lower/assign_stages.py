"""Shares out a part's outputs among stages, so that as little as can be is computed twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Store, operands_first
from kernelgen.lower.element_expr import Elements
from kernelgen.lower.inverse_layout import Box, boxes_of
from opgraph.fusion.group import Group
from opgraph.ops.dims import Dim, product, size_of
from opgraph.ops.dims import total as total_of
from opgraph.ops.table import OPS

_SHORT_ROW = 4096
"""Pieces of a row share its loops while the row fits the first-level cache, in elements."""
_LARGEST_PIECED_OUTPUT = 1 << 24
"""Whether pieces cover an output is checked element by element."""

Loops = tuple[Var, ...]


@dataclass
class Draft:
    """A stage whose variables still have the names that lowering gave them."""

    rows: Loops
    stores: list[tuple[Loops, Store]] = field(default_factory=list)
    """Each with the loops that it needs besides the rows."""

    @property
    def totals(self) -> list[Expr]:
        return _totals_under([store.value for _, store in self.stores])


def led_by_last(elements: Elements, outputs: list[str], jointly: bool = True) -> list[Draft]:
    """The last output leads. Others join its loops if they are in step with it, or are met on its way."""
    group, pending = elements.group, outputs
    drafts: list[Draft] = []
    while pending:
        leaders = _in_step(group, pending) if jointly else pending[-1:]
        size = product(group.types[pending[-1]].shape)
        pieces = elements.domains.over("o", size, partial(_stores_at, elements, leaders))
        new = list(_share_rows(elements, [(piece.loops, stores) for piece, stores in pieces]))
        pending = [x for x in pending if x not in leaders and not _attach(elements, x, new)]
        drafts += new
    return drafts


def led_by_results(elements: Elements, outputs: list[str], results: list[str]) -> list[Draft]:
    """Each of `results` leads the outputs that hold some or all of its elements, in whatever order.

    So a matmul that feeds two different transposes is computed once, although neither meets the other.
    """
    group, domains = elements.group, elements.domains
    drafts: list[Draft] = []
    for result in reversed(results):
        boxes = {x: found for x in outputs if (found := boxes_of(group, result, x, domains.max_pieces))}
        if len(boxes) > 1:
            size = product(group.types[result].shape)
            pieces = domains.over("o", size, partial(_stores_following, elements, boxes))
            drafts += _share_rows(elements, [(piece.loops, stores) for piece, stores in pieces if stores])
            outputs = [x for x in outputs if x not in boxes]
    return drafts + led_by_last(elements, outputs)


def _stores_following(elements: Elements, boxes: dict[str, list[Box]], position: Index) -> list[Store]:
    landings = [(x, box.landing(elements.domains, position)) for x, own in boxes.items() for box in own]
    return [store for x, at in landings if at is not None for store in _stores_at(elements, [x], at)]


def _stores_at(elements: Elements, outputs: list[str], position: Index) -> list[Store]:
    types = elements.group.types
    return [Store(Access(name, types[name].dtype, position), elements.at(name, position)) for name in outputs]


def _in_step(group: Group, outputs: list[str]) -> list[str]:
    """The last output, and those that share work with it element for element: no layout op lies between."""
    if len(outputs) == 1:
        return outputs
    size = product(group.types[outputs[-1]].shape)
    ties: list[set[str]] = [
        {name for name in node.inputs + node.outputs if name and product(group.types[name].shape) == size}
        for node in group.nodes
        if node.kind != "layout" and not OPS[node.op].geometry
    ]
    reached = {outputs[-1]}
    while new := [tie for tie in ties if tie & reached and not tie <= reached]:
        reached = reached.union(*new)
    return [name for name in outputs if name in reached]


def _share_rows(elements: Elements, pieces: Sequence[tuple[Loops, list[Store]]]) -> Iterator[Draft]:
    shared = _short_rows([loops for loops, _ in pieces])
    drafts: list[tuple[set[Expr], Draft]] = []
    for loops, stores in pieces:
        totals = _totals_under([store.value for store in stores])
        if not totals and not shared:
            yield Draft(loops, [((), store) for store in stores])
            continue
        spans = [elements.origins[t].span if t in elements.origins else t.vars for t in totals]
        rows = tuple(v for v in loops if any(v in span for span in spans)) if totals else shared
        # Products and windows keep a stage to themselves, unless two pieces need the same one.
        own = {total for total in totals if total in elements.origins}
        fitting = (one for one in drafts if one[1].rows == rows and (one[0] & own or one[0] == own))
        if (found := next(fitting, None)) is None:
            drafts.append(found := (own, Draft(rows)))
        found[0].update(own)
        found[1].stores.extend((tuple(v for v in loops if v not in rows), store) for store in stores)
    yield from (draft for _, draft in drafts)


def _short_rows(pieces: list[Loops]) -> Loops:
    """The outer loops that several pieces have in common, if little lies inside them."""
    rows: Loops = ()
    while len(pieces) > 1 and len(heads := {loops[len(rows) : len(rows) + 1] for loops in pieces}) == 1:
        if not (head := heads.pop()):
            break
        rows += head
    inside = [product(loop.extent for loop in loops[len(rows) :]) for loops in pieces]
    return rows if sum(n if isinstance(n, int) else _SHORT_ROW + 1 for n in inside) <= _SHORT_ROW else ()


def _attach(elements: Elements, output: str, drafts: list[Draft]) -> bool:
    """Store `output` where the drafts compute it anyway, if together they meet each of its elements."""
    if not elements.known[output]:
        return False
    tensor = elements.group.types[output]
    found: dict[Index, tuple[Draft, Loops]] = {}
    for draft in drafts:
        # An operand of a product or window is computed as it is packed or padded, which is no place to store.
        computed = set(
            operands_first([store.value for _, store in draft.stores], elements.origins.__contains__)
        )
        reductions = (total.detail for total in draft.totals if total not in elements.origins)
        scopes = [(), *(loops for loops, _ in draft.stores), *reductions]
        for position, value in elements.known[output].items():
            fitting = [loops for loops in scopes if position.vars == {*draft.rows, *loops}]
            if fitting and value in computed:
                found.setdefault(position, (draft, fitting[0]))
    chosen = _exact_cover(list(found), product(tensor.shape))
    for position in chosen:
        draft, loops = found[position]
        draft.stores.append(
            (loops, Store(Access(output, tensor.dtype, position), elements.known[output][position]))
        )
    return bool(chosen)


def _exact_cover(positions: list[Index], size: Dim) -> list[Index]:
    """Some of `positions` that visit each of `range(size)` exactly once, or none."""
    affine = [position for position in positions if position.is_affine]
    for position in affine:
        extents = {stride: atom.extent for atom, stride in position.terms}
        covered: Dim = 1
        for _ in position.terms:
            covered *= extents.pop(covered, 0)
        if position.offset == 0 and covered == size:
            return [position]
    if not isinstance(size, int) or size > _LARGEST_PIECED_OUTPUT:
        return []
    if total_of(product(atom.extent for atom, _ in position.terms) for position in affine) != size:
        return []
    visits = np.zeros(size, np.uint8)
    for position in affine:
        extents_and_strides = [
            (size_of(atom.extent, {}), size_of(stride, {})) for atom, stride in position.terms
        ]
        steps = np.ix_(*(np.arange(extent) * stride for extent, stride in extents_and_strides))
        visits[sum(steps, np.asarray(position.offset))] = 1
    return affine if visits.all() else []


def _totals_under(roots: list[Expr]) -> list[Expr]:
    return [expr for expr in operands_first(roots, lambda expr: expr.depth == 0) if expr.is_total]
