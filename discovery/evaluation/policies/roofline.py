"""A device's three roofline constants, and the probes that they are read from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from featurize import features_of
from featurize.op_counts import Work
from gpu_profiler.backends.registry import backend_of
from gpu_profiler.labels.label import Timing
from opgraph.fusion.group import Group, cut
from opgraph.fusion.sample import op_by_op
from opgraph.graph import Graph, Node
from opgraph.ops.tensors import TensorType


@dataclass(frozen=True)
class Roofline:
    launch_us: float
    flops_per_us: float
    """Flops as the op table counts them."""
    bytes_per_us: float

    def compute_and_memory_us(self, work: Work) -> tuple[float, float]:
        return work.flops / self.flops_per_us, work.bytes_moved / self.bytes_per_us

    def time_us(self, work: Work) -> float:
        return self.launch_us + max(self.compute_and_memory_us(work))


def typical_roofline(target: str) -> Roofline:
    """Round figures for one server core, or for a data-centre GPU, where nothing has been measured."""
    return Roofline(1, 3e4, 1.5e4) if backend_of(target).runs_on_host else Roofline(5, 1e7, 1.5e6)


def probes(target: str) -> dict[str, Group]:
    """Each is bound by one constant when it runs op by op."""
    return {
        "launch": _chain("Neg", 8, 16),
        "compute": _chain("Tanh", 8, backend_of(target).cached_elements),
        "memory": _chain("Neg", 2, backend_of(target).streamed_elements),
    }


def roofline_of(groups: Mapping[str, Group], timings: Mapping[str, Timing]) -> Roofline:
    """From the probes and their timings, both by name."""
    streamed = sum(2 * groups["memory"].types[node.outputs[0]].nbytes for node in groups["memory"].nodes)
    return Roofline(
        launch_us=timings["launch"].unfused_us / len(groups["launch"].nodes),
        flops_per_us=float(features_of(op_by_op(groups["compute"]))["flops"]) / timings["compute"].unfused_us,
        bytes_per_us=streamed / timings["memory"].unfused_us,
    )


def _chain(op: str, length: int, elements: int) -> Group:
    values = [f"t{at}" for at in range(length + 1)]
    nodes = tuple(Node(op, (a,), (b,)) for a, b in pairwise(values))
    types = dict.fromkeys(values, TensorType("f32", (elements,)))
    return cut(Graph(nodes, (values[0],), (values[-1],), types), range(length)).group
