"""Merges that models seldom hold: a conv with overlapping windows, and one op after it.

ONNX Runtime has fused the activations of such convs, so few merges are left to mine. Yet our kernel for
them differs most from the vendor's, and a rule needs labels of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from discovery.dataset.decision_kind import SLIDING
from discovery.mining.mine import Mined
from featurize import features_of
from opgraph.fusion.sample import Sample, sample_of
from opgraph.graph import Graph, Node
from opgraph.type_inference import result_types


def with_epilogues(single_ops: Iterable[Mined]) -> Iterator[Mined]:
    """Each counts as a sweep of its conv, so it is held out with that conv's architecture."""
    convs = [mined for mined in single_ops if _slides(mined.sample)]
    for lap in range(3):
        for at, mined in enumerate(convs):
            origins = tuple(replace(origin, own_shapes=False) for origin in mined.origins)
            yield replace(mined, sample=_followed(mined.sample, (at + lap) % 3), origins=origins)


def _slides(sample: Sample) -> bool:
    if sample.group.family != "conv":
        return False
    features = features_of(sample)
    return SLIDING.holds(features) and not features["depthwise"]


def _followed(sample: Sample, choice: int) -> Sample:
    """By an activation, a concat of channels, or a change of layout."""
    group = sample.group
    [conv], [result] = group.nodes, group.outputs
    types = {**group.types, "other": group.types[result]}
    if choice == 0:
        node = Node("Sigmoid", (result,), ("last",))
    elif choice == 1:
        node = Node("Concat", (result, "other"), ("last",), {"axis": 1})
    elif "block" in conv.attrs:
        node = Node("ReorderOutput", (result,), ("last",), {"block": conv.attrs["block"], "channels_last": 0})
    else:
        perm = (0, *range(2, len(types[result].shape)), 1)
        node = Node("Transpose", (result,), ("last",), {"perm": perm})
    [types["last"]] = result_types(node, types)
    graph = Graph(
        (conv, node), (*group.inputs, "other"), ("last",), types, group.literals, {}, group.constants
    )
    return sample_of(graph, [[0], [1]])
