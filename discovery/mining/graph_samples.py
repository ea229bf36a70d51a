"""What mining finds in one graph, as bytes that a worker can send and a cache can hold."""

from __future__ import annotations

import json
import sys
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from discovery.mining.architectures import METADATA_KEY, wiring_of
from discovery.mining.enumerate_merges import Place, fusable_nodes, walk
from opgraph.fusion.group import Group
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample, key_of
from opgraph.fusion.sampler import Sampler
from opgraph.graph import Graph, Node
from opgraph.onnx_io.importer import Imported
from opgraph.ops.tensors import TensorType
from opgraph.targets import Limits
from rule_export.planner.enumerate_decisions import decisions_in

KINDS = ("merges", "patterns", "single_ops")


@dataclass(frozen=True)
class GraphSamples:
    """The samples stay packed until they are asked for, so counting groups never builds one."""

    architecture: str
    """As the model's metadata declares it, or ""."""
    wiring: Sequence[str]
    dims: Sequence[str]
    """The symbolic dimensions of the model's inputs."""
    defaulted: Mapping[str, int]
    unknown_ops: Mapping[str, int]
    unknown_shapes: int
    families: Mapping[str, str]
    """The family of each merge's group, by the group's key."""
    packed: bytes

    def to_bytes(self) -> bytes:
        head = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "packed"}
        return json.dumps(head).encode() + b"\n" + self.packed

    @staticmethod
    def from_bytes(data: bytes) -> GraphSamples:
        head, _, packed = data.partition(b"\n")
        return GraphSamples(**json.loads(head), packed=packed)


class Unpacker:
    """Builds each group once. Groups that differ only in sizes share their nodes, and all share types."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Group, Group | None]] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._types: dict[TensorType, TensorType] = {}

    def samples(self, extract: GraphSamples) -> Iterator[tuple[str, Sample, int]]:
        """Each sample's kind, the sample, and its count."""
        body = json.loads(zlib.decompress(extract.packed))
        for key, text in body["groups"].items():
            if key not in self._groups:
                sample = Sample.from_json(json.loads(text))
                self._groups[key] = self._shared(sample.group), sample.free
        for kind in KINDS:
            for key, parts, count in body[kind]:
                group, free = self._groups[key]
                yield kind, Sample(group, tuple(map(tuple, parts)), free), count

    def _shared(self, group: Group) -> Group:
        nodes = (self._nodes.setdefault((n.op, n.inputs, n.outputs, repr(n.attrs)), n) for n in group.nodes)
        types = {sys.intern(name): self._types.setdefault(t, t) for name, t in group.types.items()}
        return replace(group, nodes=tuple(nodes), inputs=tuple(map(sys.intern, group.inputs)), types=types)


def extract_of(imported: Imported, limits: Limits) -> GraphSamples:
    """Of a model as it is written."""
    graph, declared = imported.graph, imported.metadata.get(METADATA_KEY, "")
    unknown_ops = Counter(node.op for node in graph.nodes if node.opaque.startswith("unknown op"))
    return GraphSamples(
        declared if isinstance(declared, str) else "",  # Protobuf gives bytes for what is not UTF-8.
        wiring_of(graph),
        list(imported.dims),
        dict(imported.defaulted),
        dict(unknown_ops),
        sum(node.opaque.startswith("unknown shape") for node in graph.nodes),
        *_mined(graph, limits, single_ops=False),
    )


def optimised_extract(graph: Graph, limits: Limits) -> GraphSamples:
    """Of a model as ONNX Runtime leaves it. It holds samples alone."""
    return GraphSamples("", (), (), {}, {}, 0, *_mined(graph, limits, single_ops=True))


def decided_extract(
    samples: Sequence[Sample], sizes: Mapping[str, int], dims: Mapping[str, int]
) -> GraphSamples:
    """Of the fusions that another compiler makes. `sizes` are those of the model's free dimensions."""
    wiring = sorted({pair for sample in samples for pair in wiring_of(sample.group)})
    defaulted = {name: size for name, size in sizes.items() if name not in dims}
    return GraphSamples("", wiring, list(sizes), defaulted, {}, 0, *_packed({"merges": samples}))


def _mined(graph: Graph, limits: Limits, single_ops: bool) -> tuple[dict[str, str], bytes]:
    sampler = Sampler(graph)
    merges, largest = walk(graph, limits)
    alone = []
    if single_ops:
        planner = Planner(graph)
        alone = [at for at in fusable_nodes(graph) if not why_illegal(planner, (at,), limits)]
    places: dict[str, Iterable[Place]] = {
        "merges": [*merges, *decisions_in(graph, limits)],
        "patterns": (tuple((at,) for at in group) for group in largest),
        "single_ops": (((at,),) for at in alone),
    }
    return _packed({kind: map(sampler.sample, own) for kind, own in places.items()})


def _packed(samples: Mapping[str, Iterable[Sample]]) -> tuple[dict[str, str], bytes]:
    groups: dict[str, str] = {}
    families: dict[str, str] = {}
    body: dict[str, object] = {"groups": groups}
    for kind in KINDS:
        first: dict[object, tuple[str, Place]] = {}
        counts: Counter[object] = Counter()
        for sample in samples.get(kind, ()):
            group = sample.group
            key = key_of(group, sample.free)
            if key not in groups:
                groups[key] = json.dumps(sample.to_json())
            if kind == "merges" and group.key not in families:
                families[group.key] = group.family
            alike = key, tuple(sorted(sample.parts))
            first.setdefault(alike, (key, sample.parts))
            counts[alike] += 1
        body[kind] = [(*sample, counts[alike]) for alike, sample in first.items()]
    return families, zlib.compress(json.dumps(body).encode(), 1)
