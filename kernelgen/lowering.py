"""A group becomes a loop nest, one connected part at a time, or is refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from kernelgen.domains import Domains, TooManyPieces
from kernelgen.drafts import Draft, led_by_last, led_by_results
from kernelgen.elements import Elements
from kernelgen.indices import Index, Lookup
from kernelgen.nest import Check, Nest, Stage, Unsupported
from kernelgen.operands import lookup_of
from kernelgen.stages import numbered, stages_of
from opgraph.dims import product, size_of
from opgraph.families import connected_parts
from opgraph.graph import Node
from opgraph.group import Group
from opgraph.inference import geometry_of, operand_names

_SPARE_PIECES = 40
"""How many pieces a range may be cut into, beyond one for each operand of a concat."""
_MAX_REPEATS = 8
"""How many times over a reduction or a window may be computed, unless it is small anyway."""
_SMALL_WORK = 1 << 16
_GUESSED_SIZE = 64
_PRODUCTS = ("matmul", "conv")


def lower(group: Group) -> Nest:
    """Raises `Unsupported` for the rare legal group that has no sensible nest."""
    if isinstance(nest := _nest_or_reason(group), str):
        raise Unsupported(f"no kernel can be generated for this group: {nest}")
    return nest


@lru_cache(maxsize=16384)
def can_lower(group: Group) -> bool:
    return isinstance(_nest_or_reason(group), Nest)


@lru_cache(maxsize=16384)
def lowers_to_strides(group: Group) -> bool:
    """Whether the group has a kernel in which fusing makes no index need a division at run time, and
    keeps no product from being tiled.

    Any other kernel is right, but reads its elements one by one. No feature sees that coming, so
    rules neither learn from such groups nor form them.
    """
    if isinstance(nest := _nest_or_reason(group), str):
        return False
    loads = (load for stage in nest.stages for one in stage.passes for load in one.loads)
    return not any(load.index.is_tangled for load in loads) and not any(map(_spreads_product, nest.stages))


def _spreads_product(stage: Stage) -> bool:
    has_product = any(total.op == "dot" for one in stage.passes for total in one.totals)
    return has_product and any(one.loops and one.stores for one in stage.passes)


@lru_cache(maxsize=1024)
def _nest_or_reason(group: Group) -> Nest | str:
    try:
        outputs = list(group.outputs)
        parts = [
            [group.nodes[at] for at in sorted(part)] for part in connected_parts(group, group.working_nodes)
        ]
        stages = stages_of(_drafts(group, nodes, outputs) for nodes in parts)
        checks = (check for node in group.nodes if node.kind == "gather" for check in _checks(group, node))
        return Nest(group, stages, tuple(dict.fromkeys(checks)))
    except Unsupported as error:
        return str(error)


def _drafts(group: Group, nodes: Sequence[Node], wanted: Sequence[str]) -> list[Draft]:
    """For those of the outputs `wanted` that the connected `nodes` give, the first way that works."""
    outputs = [name for node in nodes for name in node.outputs if name in wanted]
    ways: list[Callable[[Elements, list[str]], list[Draft]]] = [led_by_last]
    if len(outputs) > 1:
        ways.append(partial(led_by_last, jointly=False))
        if products := [node.outputs[0] for node in nodes if node.kind in _PRODUCTS]:
            ways.append(partial(led_by_results, results=products))
    pieces = _SPARE_PIECES + sum(len(node.inputs) for node in nodes if node.op == "Concat")
    reason = "its indices are too tangled"
    for max_pieces, way in ((limit, way) for limit in (pieces, 1) for way in ways):
        try:
            elements = Elements(group, Domains(max_pieces))
            drafts = way(elements, outputs)
            _check_totals(elements, nodes, drafts)
            return drafts
        except (TooManyPieces, RecursionError):
            continue
        except Unsupported as error:
            reason = str(error)
    raise Unsupported(reason)


def _check_totals(elements: Elements, nodes: Sequence[Node], drafts: list[Draft]) -> None:
    group = elements.group
    sizes = dict.fromkeys(group.symbols, _GUESSED_SIZE)
    values = (name for node in nodes for name in node.inputs + node.outputs if name)
    largest = max(size_of(product(group.types[name].shape), sizes) for name in values)
    spent: Counter[str] = Counter()
    for draft in drafts:
        for total in draft.totals:
            work = size_of(product(loop.extent for loop in draft.rows + total.detail), sizes)
            origin = elements.origins.get(total)
            if not total.vars <= set(draft.rows) or (not origin and _is_excessive(work, largest)):
                name = origin.node.op if origin else "a reduction"
                raise Unsupported(f"{name} would be computed again for every element that reads it")
            if origin:
                spent[origin.node.outputs[0]] += work
    for result, work in spent.items():
        node = group.nodes[group.producer[result]]
        needed = size_of(product(geometry_of(node, group.types).loops), sizes)
        if work > needed if node.kind in _PRODUCTS else _is_excessive(work, needed):
            raise Unsupported(f"{node.op} would be computed more than once")


def _is_excessive(work: int, needed: int) -> bool:
    return work > max(_SMALL_WORK, _MAX_REPEATS * needed)


def _checks(group: Group, gather: Node) -> Iterator[Check]:
    for axis in (axis for axes in geometry_of(gather, group.types).reads.values() for axis in axes):
        if not axis.lookup:
            continue
        indices = gather.inputs[operand_names(gather).index(axis.lookup)]
        elements, count = Elements(group, Domains(_SPARE_PIECES)), product(group.types[indices].shape)
        try:
            pieces = elements.domains.over("o", count, partial(elements.at, indices))
        except TooManyPieces:
            raise Unsupported("a gather's indices are too tangled") from None
        for piece, element in pieces:
            if isinstance(lookup := lookup_of(element, axis.extent), Lookup):
                needed = tuple(loop for loop in piece.loops if loop in element.vars)
                loops = numbered("i", needed)
                index = lookup.index.substitute(dict(zip(needed, map(Index.of, loops), strict=True)))
                yield Check(loops, replace(lookup, index=index))
