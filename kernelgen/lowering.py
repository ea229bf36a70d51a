"""A group becomes a loop nest: its outputs are shared out among stages, and each stage into passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from kernelgen.domains import Domains, TooManyPieces
from kernelgen.elements import Elements
from kernelgen.indices import Index, Var
from kernelgen.nest import Access, Expr, Nest, Pass, Stage, Store, Unsupported, make, operands_first
from opgraph.dims import Dim, product, size_of
from opgraph.dims import total as total_of
from opgraph.group import Group

_SPARE_PIECES = 40
"""How many pieces a range may be cut into, beyond one for each operand of a concat."""
_SHORT_ROW = 4096
"""Pieces of a row share its loops while the row fits the first-level cache, in elements."""
_MAX_REPEATS = 8
"""How many times over a reduction may be computed, unless it is small anyway."""
_SMALL_WORK = 1 << 16
_GUESSED_SIZE = 64
_LARGEST_PIECED_OUTPUT = 1 << 24
"""Whether pieces cover an output is checked element by element."""


@dataclass
class _Draft:
    """A stage whose variables still have the names that lowering gave them."""

    rows: tuple[Var, ...]
    stores: list[tuple[tuple[Var, ...], Store]] = field(default_factory=list)
    """Each with the loops that it needs besides the rows."""

    @property
    def totals(self) -> list[Expr]:
        return _totals_under([store.value for _, store in self.stores])


@lru_cache(maxsize=1024)
def lower(group: Group) -> Nest:
    """Raises `Unsupported` for the rare legal group that has no sensible nest."""
    pieces = _SPARE_PIECES + sum(len(node.inputs) for node in group.nodes if node.op == "Concat")
    reason = "its indices are too tangled"
    ways = (True, False) if len(group.outputs) > 1 else (True,)
    for max_pieces, jointly in ((limit, way) for limit in (pieces, 1) for way in ways):
        try:
            drafts = _drafts(Elements(group, Domains(max_pieces)), jointly)
            _check_reductions(group, drafts)
            return Nest(group, tuple(map(_stage, drafts)))
        except (TooManyPieces, RecursionError):
            continue
        except Unsupported as error:
            reason = str(error)
    raise Unsupported(f"no kernel can be generated for this group: {reason}")


@lru_cache(maxsize=1024)
def can_lower(group: Group) -> bool:
    try:
        lower(group)
    except Unsupported:
        return False
    return True


def lowers_to_strides(group: Group) -> bool:
    """Whether the group has a kernel in which no index needs a division at run time.

    Any other kernel is right, but reads its elements one by one. No feature sees that coming, so
    rules neither learn from such groups nor form them.
    """
    if not can_lower(group):
        return False
    loads = (load for stage in lower(group).stages for one in stage.passes for load in one.loads)
    return all(isinstance(atom, Var) for load in loads for atom, _ in load.index.terms)


def _drafts(elements: Elements, jointly: bool) -> list[_Draft]:
    """The last output leads. Others join its loops if they are in step with it, or are met on its way."""
    group, pending = elements.group, list(elements.group.outputs)
    drafts: list[_Draft] = []
    while pending:
        leaders = _in_step(group, pending) if jointly else pending[-1:]
        size = product(group.types[pending[-1]].shape)
        pieces = elements.domains.over("o", size, partial(_stores_at, elements, leaders))
        new = list(_share_rows([(piece.loops, stores) for piece, stores in pieces]))
        pending = [x for x in pending if x not in leaders and not _attach(elements, x, new)]
        drafts += new
    return drafts


def _stores_at(elements: Elements, outputs: list[str], position: Index) -> list[Store]:
    types = elements.group.types
    return [Store(Access(name, types[name].dtype, position), elements.at(name, position)) for name in outputs]


def _in_step(group: Group, outputs: list[str]) -> list[str]:
    """The last output, and those that share work with it element for element: no layout op lies between."""
    size = product(group.types[outputs[-1]].shape)
    ties: list[set[str]] = [
        {name for name in node.inputs + node.outputs if name and product(group.types[name].shape) == size}
        for node in group.nodes
        if node.kind != "layout"
    ]
    reached = {outputs[-1]}
    while new := [tie for tie in ties if tie & reached and not tie <= reached]:
        reached = reached.union(*new)
    return [name for name in outputs if name in reached]


def _share_rows(pieces: Sequence[tuple[tuple[Var, ...], list[Store]]]) -> Iterator[_Draft]:
    shared = _short_rows([loops for loops, _ in pieces])
    drafts: dict[tuple[Var, ...], _Draft] = {}
    for loops, stores in pieces:
        totals = _totals_under([store.value for store in stores])
        rows = tuple(v for v in loops if any(v in total.vars for total in totals)) if totals else shared
        own = [(tuple(v for v in loops if v not in rows), store) for store in stores]
        if totals or shared:
            drafts.setdefault(rows, _Draft(rows)).stores.extend(own)
        else:
            yield _Draft(loops, [((), store) for store in stores])
    yield from drafts.values()


def _short_rows(pieces: list[tuple[Var, ...]]) -> tuple[Var, ...]:
    """The outer loops that several pieces have in common, if little lies inside them."""
    rows: tuple[Var, ...] = ()
    while len(pieces) > 1 and len(heads := {loops[len(rows) : len(rows) + 1] for loops in pieces}) == 1:
        if not (head := heads.pop()):
            break
        rows += head
    inside = [product(loop.extent for loop in loops[len(rows) :]) for loops in pieces]
    return rows if sum(n if isinstance(n, int) else _SHORT_ROW + 1 for n in inside) <= _SHORT_ROW else ()


def _attach(elements: Elements, output: str, drafts: list[_Draft]) -> bool:
    """Store `output` where the drafts compute it anyway, if together they meet each of its elements."""
    tensor = elements.group.types[output]
    found: dict[Index, tuple[_Draft, tuple[Var, ...]]] = {}
    for draft in drafts:
        computed = set(operands_first([store.value for _, store in draft.stores], lambda _: False))
        scopes = [(), *(loops for loops, _ in draft.stores), *(total.detail for total in draft.totals)]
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
    affine = [position for position in positions if all(isinstance(atom, Var) for atom, _ in position.terms)]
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


def _check_reductions(group: Group, drafts: list[_Draft]) -> None:
    sizes = dict.fromkeys(group.symbols, _GUESSED_SIZE)
    largest = max(size_of(product(tensor.shape), sizes) for tensor in group.types.values())
    for draft in drafts:
        for total in draft.totals:
            work = size_of(product(loop.extent for loop in draft.rows + total.detail), sizes)
            if not total.vars <= set(draft.rows) or work > max(_SMALL_WORK, _MAX_REPEATS * largest):
                raise Unsupported("a reduction would be computed again for every element that reads it")


def _stage(draft: _Draft) -> Stage:
    rename = _Renamer(draft.rows)
    passes: defaultdict[tuple[int, tuple[Var, ...]], tuple[list[Expr], list[Store]]]
    passes = defaultdict(lambda: ([], []))
    for total in dict.fromkeys(rename.expr(total, ()) for total in draft.totals):
        passes[total.depth - 1, total.detail][0].append(total)
    for loops, store in draft.stores:
        own, depth = _numbered("j", loops), store.value.depth
        depth = min((d for d, other in passes if other == own and d >= depth), default=depth)
        passes[depth, own][1].append(
            Store(rename.access(store.access, loops), rename.expr(store.value, loops))
        )
    order = sorted(passes, key=lambda key: key[0])
    return Stage(
        _numbered("i", draft.rows),
        tuple(Pass(key[1], tuple(passes[key][0]), tuple(passes[key][1])) for key in order),
    )


def _numbered(prefix: str, loops: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{at}", loop.extent) for at, loop in enumerate(loops))


class _Renamer:
    """Names variables by their place, so that equal work in two passes becomes one expression."""

    def __init__(self, rows: tuple[Var, ...]) -> None:
        self._rows = rows
        self._done: defaultdict[tuple[Var, ...], dict[Expr, Expr]] = defaultdict(dict)

    def index(self, index: Index, loops: tuple[Var, ...]) -> Index:
        names = map(Index.of, _numbered("i", self._rows) + _numbered("j", loops))
        return index.substitute(dict(zip(self._rows + loops, names, strict=True)))

    def access(self, access: Access, loops: tuple[Var, ...]) -> Access:
        return replace(access, index=self.index(access.index, loops))

    def expr(self, root: Expr, loops: tuple[Var, ...]) -> Expr:
        done = self._done[loops]
        for expr in operands_first([root], lambda expr: expr.is_total or expr in done):
            if expr in done:
                continue
            if expr.is_total:
                body = self.expr(expr.args[0], expr.detail)
                done[expr] = make(expr.op, expr.kind, body, detail=_numbered("j", expr.detail))
            elif expr.op in ("load", "below"):
                renamed = self.access if expr.op == "load" else self.index
                done[expr] = make(expr.op, expr.kind, detail=renamed(expr.detail, loops))
            else:
                done[expr] = make(expr.op, expr.kind, *map(done.__getitem__, expr.args), detail=expr.detail)
        return done[root]
