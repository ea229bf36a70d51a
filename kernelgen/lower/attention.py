"""Reads an attention group as `Attention`, by following an output's element back through its ops.

The two products and the softmax each answer with a leaf, and note where they were asked. The outer
loops are found as for any nest. Keys and depth stay one loop each, so that a schedule can tile them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from kernelgen.ir.attention import Attention, Patch
from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Access, Expr, Store, Unsupported, load, operands_first
from kernelgen.ir.op_formula import Formula, Place
from kernelgen.ir.substitute import substituted, substituted_access
from kernelgen.lower.element_expr import Elements
from kernelgen.lower.split_loops import Domains, TooManyPieces
from opgraph.fusion.find_attention import core_from
from opgraph.fusion.group import Group
from opgraph.graph import Node
from opgraph.ops.dims import Dim, never_negative, product, row_major_strides, terms_of
from opgraph.ops.geometry import Geometry
from opgraph.type_inference import geometry_of, operand_names

_MAX_PIECES = 16
_PATCH_LOOP = "patch_"


@lru_cache(maxsize=256)
def attentions(group: Group) -> tuple[Attention, ...]:
    """What stores the `attended_outputs`. Raises `Unsupported`.

    There are several only if the queries come from a concat, or the outputs differ in layout.
    """
    outputs = attended_outputs(group)
    if len({product(group.types[name].shape) for name in outputs}) == 1 and len(outputs) > 1:
        try:
            return _read(group, outputs)
        except Unsupported:
            pass
    return tuple(one for name in outputs for one in _read(group, [name]))


def attended_outputs(group: Group) -> list[str]:
    """The outputs that follow from a product. Ordinary stages store the others, such as a grown cache."""
    reached: set[str] = set()
    for node in group.nodes:
        if node.kind == "matmul" or reached.intersection(node.inputs):
            reached.update(node.outputs)
    return [name for name in group.outputs if name in reached]


def _read(group: Group, outputs: list[str]) -> tuple[Attention, ...]:
    size = product(group.types[outputs[0]].shape)
    for max_pieces in (_MAX_PIECES, 1):
        domains = _WholeLoops(max_pieces)
        try:
            pieces = domains.over("o", size, partial(_attention_at, group, domains, outputs))
        except (TooManyPieces, RecursionError):
            continue
        return tuple(_with_loops(one, piece.loops) for piece, one in pieces)
    raise Unsupported("the indices of its attention are too tangled")


class _WholeLoops(Domains):
    """Splits only the outer loops. A patch's loops may be cut; the keys of the scores stay whole."""

    def divide(self, index: Index, divisor: Dim, quotient_extent: Dim) -> tuple[Index, Index]:
        """A patch of transposed keys starts at `depth * (past + new) + past`, whose rows must be counted."""
        if not isinstance(divisor, int) and quotient_extent != 1:
            names, factor = terms_of(divisor)[0]
            most = dict(terms_of(index.offset)).get(names, 0) // factor
            for rows in (most, most - 1):
                if rows > 0 and never_negative(index.bounds()[0] - rows * divisor):
                    quotient, rest = super().divide(index + -rows * divisor, divisor, quotient_extent - rows)
                    return quotient + rows, rest
        return super().divide(index, divisor, quotient_extent)

    def _split_at_period(self, index: Index, divisor: Dim) -> None:
        outer = [(v, n) for v, n in index.terms if isinstance(v, Var) and v.name.startswith("o")]
        super()._split_at_period(Index(tuple(outer)), divisor)

    def _cut_at(self, index: Index, bound: Dim) -> None:
        if all(var.name != "key" for var in index.vars):
            super()._cut_at(index, bound)


@dataclass(frozen=True)
class _Product:
    """A matmul at one position of its result. As a `Place`, it answers for its total with a leaf."""

    elements: Elements
    node: Node
    position: Index
    leaf: Expr

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.node, self.elements.group.types)

    @property
    def length(self) -> Dim:
        return product(self.geometry.reduced)

    def value(self, operand: str) -> str:
        return self.node.inputs[list(operand_names(self.node)).index(operand)]

    def locate(self, operand: str, step: Index) -> Index:
        """Where `operand` is read at that step of the total."""
        geometry, walk = self.geometry, self.elements.domains.walk
        axes, kept = geometry.reads[operand], len(geometry.kept)
        strides: list[Dim] = [0] * len(geometry.loops)
        for axis, stride in zip(axes, row_major_strides([axis.extent for axis in axes]), strict=True):
            for loop, multiple in axis.at.steps:
                strides[loop] += stride * multiple
        start = walk(self.position, geometry.kept, tuple(strides[:kept]))
        return start + walk(step, geometry.reduced, tuple(strides[kept:]))

    def operand(self, name: str) -> list[Expr]:
        return [self.elements.at(self.value(name), self.locate(name, Index()))]

    def total(self, op: str, body: Callable[[Place], Expr]) -> Expr:
        return self.leaf

    def row_length(self) -> Expr:
        raise Unsupported("a product has no rows")


class _Leaves(Elements):
    def __init__(self, group: Group, domains: Domains) -> None:
        super().__init__(group, domains)
        leading = [at for at in group.working_nodes if group.nodes[at].kind not in ("pointwise", "layout")]
        core = core_from(group, leading[0]) if group.nodes[leading[0]].kind == "matmul" else None
        if not core or not set(leading) <= set(core.nodes):
            raise Unsupported("attention holds two products, a softmax between them, and no other total")
        self.softmax = group.nodes[leading[1]]
        """The Softmax, or the ReduceMax of one that is spelled out: either reads the scores."""
        last = group.nodes[core.softmax]
        last = last if last.op == "Softmax" else group.nodes[group.consumers[last.outputs[0]][0]]
        self.nodes = {"dot": group.nodes[core.scores], "probability": last, "result": group.nodes[core.mix]}
        self._names = {node.outputs[0]: name for name, node in self.nodes.items()}

    def _compute(self, value: str, position: Index) -> Expr:
        if value in self.softmax.outputs and value not in self._names:
            raise Unsupported("the steps of its softmax are read by other ops")
        if (name := self._names.get(value)) is None:
            return super()._compute(value, position)
        leaf = load(Access(name, "f32", position))
        if name == "probability":
            return leaf
        place = self.product(leaf)
        return Formula(place.geometry.formula, place.geometry.numbers, "float").result(0, place)

    def product(self, leaf: Expr) -> _Product:
        return _Product(self, self.nodes[leaf.detail.buffer], leaf.detail.index, leaf)

    def leaves(self, roots: Iterable[Expr]) -> list[Expr]:
        return [e for e in operands_first(roots) if e.op == "load" and e.detail.buffer in self.nodes]

    def only(self, name: str, roots: Iterable[Expr]) -> Expr:
        """The one leaf under `roots`."""
        leaves = self.leaves(roots)
        if [leaf.detail.buffer for leaf in leaves] != [name]:
            raise Unsupported("its scores or its results are read in more than one way")
        return leaves[0]

    def patches(self, value: str, position: Index, loops: Sequence[Var]) -> tuple[Patch, ...]:
        """`value` at `position` as `loops` run, in rectangles within which no concat has to choose."""
        if not loops:
            if self.leaves([element := self.at(value, position)]):
                raise Unsupported("its scores are read in more than one way")
            return (Patch({}, element),)
        loop, found = loops[0], []
        pieces = self.domains.over(
            _PATCH_LOOP + loop.name,
            loop.extent,
            lambda step: self.patches(value, position.substitute({loop: step}), loops[1:]),
        )
        for piece, inner in pieces:
            start = piece.position.offset
            span = (start, start + product(own.extent for own in piece.loops))
            back = dict.fromkeys(piece.loops, Index.of(loop) + -start)
            found += [Patch({loop: span, **patch.spans}, substituted(patch.value, back)) for patch in inner]
        return tuple(found)


def _attention_at(group: Group, domains: Domains, outputs: list[str], position: Index) -> Attention:
    """Its outer loops are yet to be told apart."""
    elements = _Leaves(group, domains)
    stores = [Store(Access(x, group.types[x].dtype, position), elements.at(x, position)) for x in outputs]
    mix = elements.product(elements.only("result", [store.value for store in stores]))
    softmax, key = elements.softmax, Var("key", mix.length)
    weight = elements.at(mix.value("a"), mix.locate("a", Index.of(key)))
    probability = elements.only("probability", [weight])
    _check_rows(domains, group, softmax, probability.detail.index, key)
    score = elements.at(softmax.inputs[0], probability.detail.index)
    scores = elements.product(elements.only("dot", [score]))
    depth = Var("depth", scores.length)
    q, k = (scores.locate(name, Index.of(depth)) for name in "ab")
    if key in q.vars:
        raise Unsupported("its softmax runs across its queries")
    return Attention(
        (), (), key, depth, Var("width", 1),
        q=elements.patches(scores.value("a"), q, [depth]),
        k=elements.patches(scores.value("b"), k, [key, depth]),
        v=elements.patches(mix.value("b"), mix.locate("b", Index.of(key)), [key]),
        dot=scores.leaf, score=score, probability=probability, weight=weight,
        result=mix.leaf, stores=tuple(stores),
    )  # fmt: skip


def _check_rows(domains: Domains, group: Group, softmax: Node, position: Index, key: Var) -> None:
    shape, axes = group.types[softmax.inputs[0]].shape, softmax.attrs["axes"]
    strides = row_major_strides(shape)
    row = domains.walk(position, shape, tuple(0 if axis in axes else n for axis, n in enumerate(strides)))
    if (
        key in row.vars
        or product(shape[axis] for axis in axes) != key.extent
        or (key.extent != 1 and position.stride(key) in (0, None))
    ):
        raise Unsupported("its softmax does not run along the keys of its second product")


def _with_loops(one: Attention, loops: tuple[Var, ...]) -> Attention:
    def vars_of(patches: Iterable[Patch]) -> set[Var]:
        return {var for patch in patches for var in patch.value.vars}

    of_weights = vars_of(one.q + one.k) | one.score.vars | one.weight.vars
    widths = [loop for loop in loops if loop in vars_of(one.v) - of_weights]
    widths.sort(key=lambda loop: one.result.detail.index.stride(loop) == 1)
    renamed = {loop: Var(f"i{at}", loop.extent) for at, loop in enumerate(loops)}
    width = Var("width", widths[-1].extent) if widths else one.width
    outer = [loop for loop in loops if loop not in widths[-1:]]
    renamed |= dict.fromkeys(widths[-1:], width)
    of_keys = vars_of(one.k + one.v)
    return replace(
        _substituted(one, {old: Index.of(new) for old, new in renamed.items()}),
        batch=tuple(renamed[loop] for loop in outer if loop in of_keys),
        queries=tuple(renamed[loop] for loop in outer if loop not in of_keys),
        width=width,
    )


def _substituted(one: Attention, values: Mapping[Var, Index]) -> Attention:
    expr = partial(substituted, values=values, done={})

    def patches(operand: tuple[Patch, ...]) -> tuple[Patch, ...]:
        return tuple(Patch(patch.spans, expr(patch.value)) for patch in operand)

    return replace(
        one, q=patches(one.q), k=patches(one.k), v=patches(one.v),
        dot=expr(one.dot), score=expr(one.score), probability=expr(one.probability),
        weight=expr(one.weight), result=expr(one.result),
        stores=tuple(Store(substituted_access(s.access, values), expr(s.value)) for s in one.stores),
    )  # fmt: skip
