"""The features of siblings, and of groups with a matmul, conv, window or gather. Each is 0 elsewhere."""

from __future__ import annotations

import math

from featurize.analysis import Analysis
from featurize.loop_sizes import Loops
from opgraph.fusion.conv_fold import fold_of
from opgraph.fusion.families import connected_parts
from opgraph.fusion.group import Group, cut
from opgraph.ops.kinds import CONTRACTIONS, VENDORED
from opgraph.ops.tensors import DTYPES, FLOATS


def siblings(a: Analysis) -> int:
    if a.group.family == "batched_matmul":
        return len(a.nodes("matmul"))
    return len(connected_parts(a.group, a.group.working_nodes))


def is_foldable(group: Group) -> bool:
    kinds = [group.nodes[at].kind for at in group.working_nodes]
    return len(kinds) > 1 and "conv" in kinds and fold_of(group) is not None


def vendor_parts(a: Analysis) -> int:
    def is_vendors(part: tuple[int, ...]) -> bool:
        kinds = [a.group.nodes[at].kind for at in part]
        if len(part) == 1:
            return kinds[0] in VENDORED
        return "conv" in kinds and is_foldable(cut(a.group, part).group)

    return sum(map(is_vendors, a.sample.parts))


def largest(a: Analysis, *kinds: str) -> Loops:
    return max((a.loops[at] for at in _of_kind(a, *kinds)), key=lambda loops: loops.steps, default=Loops())


def scores(a: Analysis) -> Loops:
    """The first matmul of attention, which the second depends on."""
    return a.loops[_of_kind(a, "matmul")[0]] if a.group.family == "attention" else Loops()


def has_constant_weights(a: Analysis) -> bool:
    nodes = [a.group.nodes[at] for at in _of_kind(a, *CONTRACTIONS)]
    return bool(nodes) and all(not a.group.constants.isdisjoint(node.inputs[:2]) for node in nodes)


def fits_tensor_cores(a: Analysis) -> bool:
    """They load 16 bytes of a line at a time. A conv's lines run along its channels."""

    def fits(at: int) -> bool:
        loops, dtype = a.loops[at], a.group.types[a.group.nodes[at].inputs[0]].dtype
        line = math.gcd(loops.n, loops.k // max(loops.taps, 1))
        return dtype in FLOATS and line * DTYPES[dtype].itemsize % 16 == 0

    return {fits(at) for at in _of_kind(a, *CONTRACTIONS)} == {True}


def tail_share(a: Analysis) -> float:
    inside = a.instructions({at: a.unfused_evaluations[at] for at in _of_kind(a, *CONTRACTIONS)})
    return 1 - inside / a.instructions(a.unfused_evaluations) if inside else 0


def prologue_ops(a: Analysis) -> int:
    """What follows another such op is not counted: the softmax of attention is no prologue."""
    feeds, follows = set(a.loops), set(a.loops)
    edges = [
        (a.group.producer[access.operand], at)
        for at, accesses in a.accesses.items()
        for access in accesses
        if access.operand in a.group.producer
    ]
    for producer, reader in edges:
        if producer in follows:
            follows.add(reader)
    for producer, reader in reversed(edges):
        if reader in feeds and producer not in follows:
            feeds.add(producer)
    return len(feeds - follows)


def window_overlap(a: Analysis) -> float:
    def overlap(at: int) -> float:
        loops, image = a.loops[at], a.group.types[a.group.nodes[at].inputs[0]]
        return round(loops.batch * loops.m * loops.k / image.elements, 6)

    return max(map(overlap, _of_kind(a, "conv", "window")), default=0)


def is_depthwise(a: Analysis) -> bool:
    conv = largest(a, "conv")
    return conv.batch > 1 and conv.k == conv.taps


def bag_size(a: Analysis) -> int:
    if not a.nodes("gather"):
        return 0
    # A norm runs along each row, and a bag across them.
    along_rows = a.reduces_innermost and row_width(a) > 1
    return 1 if along_rows else max(a.reduction_extent(reduced=True), 1)


def row_width(a: Analysis) -> int:
    tables = ((a.group.types[node.inputs[0]].extents, node.attrs["axis"]) for node in a.nodes("gather"))
    return min((math.prod(extents[axis + 1 :]) for extents, axis in tables), default=0)


def table_bytes(a: Analysis) -> int:
    return sum(a.group.types[table].nbytes for table in {node.inputs[0] for node in a.nodes("gather")})


def _of_kind(a: Analysis, *kinds: str) -> list[int]:
    return [at for at in a.loops if a.group.nodes[at].kind in kinds]
