"""Sweeps of a sample whose model leaves sizes free. At other such sizes it needs no new kernel."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from itertools import count

from opgraph.fusion.group import Group
from opgraph.fusion.group_sizes import Observed, solved
from opgraph.fusion.sample import Sample
from opgraph.ops.dims import size_of
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.layout import ShapeError

_DOUBLINGS = (-6.0, 3.0)
"""From a prompt of two tokens to one of a thousand, if the sample has 128."""
_GOLDEN = 0.618
"""Steps of this leave no wide gap in a range, however few are taken."""
_BATCHES = (2, 3, 4, 8, 16, 32)
_BATCHED, _APART, _SINGLE = 0.3, 0.2, 0.1
"""How often a size of 1 grows, equal sizes go their own ways, and a long one becomes 1 as in decoding."""
_DRAWS = 24


def at_other_sizes(sample: Sample) -> Iterator[Sample]:
    """Distinct, and the same ones on every call. A sample of fixed size has none."""
    if not sample.free:
        return
    draw, given = random.Random(_seed(sample)), {sample.group}
    places = count(draw.random(), _GOLDEN)
    for _ in range(_DRAWS):
        try:
            sizes = _drawn(sample.free.sizes, next(places) % 1, draw)
            other = Sample.of(sample.free.deciding_for(sizes), sample.parts)
        except ShapeError:
            continue
        if other.group not in given and all(tensor.elements for tensor in other.group.types.values()):
            given.add(other.group)
            yield other


def _seed(sample: Sample) -> str:
    """The merges around one matmul or conv get the same sizes, and so share that op's own labels."""
    group = sample.group
    dense = [node for node in group.nodes if node.kind in CONTRACTIONS]
    return str([group.types[x] for x in dense[0].inputs[:2]]) if len(dense) == 1 else sample.key


def _drawn(sizes: Mapping[str, int], place: float, draw: random.Random) -> dict[str, int]:
    """Long sizes share the growth, as an image's sides do. A size of 1 is taken for a batch."""
    long = [name for name, size in sizes.items() if size > 1]
    short = [name for name in sizes if name not in long]
    doublings = _DOUBLINGS[0] + place * (_DOUBLINGS[1] - _DOUBLINGS[0])
    drawn, is_apart = dict(sizes), draw.random() < _APART
    for name in long:
        growth = 2 ** (doublings / len(long) + is_apart * draw.uniform(-1.5, 1.5))
        drawn[name] = max(1, round(sizes[name] * growth))
    if long and draw.random() < _SINGLE:
        drawn[draw.choice(long)] = 1
    if short and (not long or draw.random() < _BATCHED):
        drawn[draw.choice(short)] = draw.choice(_BATCHES)
    return drawn


def with_free_sizes_of(sample: Sample, swept: Group) -> Group:
    """`swept`, with run-time sizes where the sample has them. Raises `ShapeError` if its ops forbid that."""
    free, old = sample.free, sample.group
    if not free or [(n.op, n.inputs) for n in old.nodes] != [(n.op, n.inputs) for n in swept.nodes]:
        raise ShapeError("it has no free sizes, or is another group")
    shapes = {x: free.types[x].shape for x in free.inputs}
    for x in old.inputs:
        dims = zip(shapes[x], old.types[x].extents, swept.types[x].extents, strict=True)
        shapes[x] = tuple(new if isinstance(dim, int) or new == 1 < was else dim for dim, was, new in dims)
    nodes = [
        own if own.size_operands or was.attrs == new.attrs else new
        for own, was, new in zip(free.nodes, old.nodes, swept.nodes, strict=True)
    ]
    group = free.with_shapes(list(shapes.values()), nodes)

    def read(each: Observed) -> int:
        return (
            size_of(each.expected, free.sizes)
            if each.is_element
            else swept.types[each.value].extents[each.at]
        )

    group = group.deciding_for(solved(group.observed, read))
    if group.as_sampled() != swept:
        raise ShapeError("its free sizes do not give those shapes")
    return group
