"""Layout ops read backwards: where an element of an inner value lands in an output that follows from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from kernelgen.ir.indices import Index, Var
from kernelgen.ir.loop_nest import Unsupported
from kernelgen.lower.element_expr import Elements
from kernelgen.lower.split_loops import Domains
from opgraph.fusion.group import Group
from opgraph.ops.dims import Dim, exact_quotient, never_negative, product, terms_of

_TANGLED = "its outputs order the elements of one product in ways that do not nest"


@dataclass(frozen=True)
class _Range:
    """Steps `start` to `stop` of an axis of the value, which has `count` steps of `stride`."""

    count: Dim
    stride: Dim
    start: Dim
    stop: Dim
    output_stride: Dim


@dataclass(frozen=True)
class Box:
    """A block of a value, each element of which gives one element of an output."""

    ranges: tuple[_Range, ...]
    """Outermost first. Their axes make up the whole value."""
    corner: Dim
    """Where its first element lands."""

    def landing(self, domains: Domains, position: Index) -> Index | None:
        """Where the value's element at `position` lands, or None if it lies outside the block."""
        landed = Index(offset=self.corner)
        for axis in self.ranges:
            step, position = domains.divide(position, axis.stride, axis.count)
            before, within = domains.is_below(step, axis.start), domains.is_below(step, axis.stop)
            if before is None or within is None or not step.is_affine:
                raise Unsupported(_TANGLED)
            if before or not within:
                return None
            landed += (step + -axis.start) * axis.output_stride
        return landed


def boxes_of(group: Group, value: str, output: str, max_pieces: int) -> list[Box]:
    """Blocks of `value` that give each element of `output` once, or none if there are no such blocks."""
    probe = Elements(group, Domains(max_pieces))
    boxes = []
    for piece, _ in probe.domains.over("o", product(group.types[output].shape), partial(probe.at, output)):
        alone = Elements(group, Domains(max_pieces))
        alone.at(output, piece.position)
        met = list(alone.known[value])
        if len(met) != 1 or met[0].vars != set(piece.loops):
            return []
        if (box := _box(met[0], product(group.types[value].shape), piece.position)) is None:
            return []
        boxes.append(box)
    return boxes


def _box(source: Index, size: Dim, target: Index) -> Box | None:
    ranges, offset = [], source.offset
    longest_first = sorted(source.terms, key=lambda term: [(-len(s), -n) for s, n in terms_of(term[1])])
    for var, stride in longest_first:
        count, start = exact_quotient(size, stride), exact_quotient(offset, stride)
        if isinstance(offset, int) and isinstance(stride, int):
            start = offset // stride
        if not isinstance(var, Var) or count is None or start is None:
            return None
        if not never_negative(stride) or not never_negative(count - start - var.extent):
            return None
        ranges.append(_Range(count, stride, start, start + var.extent, dict(target.terms)[var]))
        size, offset = stride, offset - start * stride
    return Box((*ranges, _Range(size, 1, offset, offset + 1, 0)), target.offset)
