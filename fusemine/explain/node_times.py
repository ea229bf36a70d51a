"""How long each op of a model takes before any fusing: measured in ONNX Runtime, or else estimated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from discovery.evaluation.policies.roofline import typical_roofline
from featurize.analysis import Analysis
from gpu_profiler.measure.timer_lock import HOST, timer_lock
from hostutil.errors import FusemineError
from opgraph.graph import Graph
from opgraph.onnx_io.importer import Imported
from opgraph.ops.dims import size_of
from opgraph.ops.tensors import DTYPES, TensorType
from ort_backend.bench.bench import node_times_us
from rule_export.planner.facts import Facts

_LONGEST_RUN_US, _MOST_WEIGHT_BYTES = 5e6, 2 << 30
"""A larger model would keep its reader waiting for minutes."""


@dataclass(frozen=True)
class Times:
    by_node_us: Sequence[float]
    total_us: float
    """With the ops that the graph leaves out."""
    is_measured: bool
    """Of an estimate, only the shares mean anything."""
    basis: str
    """A sentence."""

    def share(self, nodes: Sequence[int]) -> float:
        return sum(self.by_node_us[at] for at in nodes) / (self.total_us or 1)


def estimated_times(facts: Facts, target: str) -> Times:
    roofline, graph = typical_roofline(target), facts.graph
    times_us = [0.0] * len(graph.nodes)
    for at in graph.working_nodes:
        node = graph.nodes[at]
        if not node.opaque and (sample := facts.sample(((at,),))):
            times_us[at] = roofline.time_us(Analysis(sample).fused)
        else:
            touched = node.outputs if node.op in ("Shape", "Size") else (*node.inputs, *node.outputs)
            times_us[at] = roofline.launch_us + _bytes_of(graph, touched) / roofline.bytes_per_us
    basis = (
        f"Shares are an estimate, and nothing was run: a roofline with round figures for a typical {target} "
        "device, one kernel for each op. An unknown op counts only for the bytes that it moves."
    )
    return Times(times_us, sum(times_us), False, basis)


def measured_times(model: Path, imported: Imported, estimate: Times, cache_dir: Path) -> Times:
    """`imported` is the optimised model. Raises `FusemineError` if it is too large, or does not run."""
    graph = imported.graph
    if estimate.total_us > _LONGEST_RUN_US or _bytes_of(graph, tuple(graph.constants)) > _MOST_WEIGHT_BYTES:
        raise FusemineError(f"{model}: is too large to be timed in passing; `fusemine bench` times it")
    with timer_lock(HOST):
        profile_us = node_times_us(model, imported.dims, cache_dir)
    times_us = [profile_us.get(node.name, 0.0) for node in graph.nodes]
    for composite in imported.composites:
        parts = sorted({graph.producer[value] for value in composite.values if value in graph.producer})
        whole_us = sum(estimate.by_node_us[at] for at in parts) or 1
        for at in parts:
            times_us[at] = profile_us.get(composite.original.name, 0) * estimate.by_node_us[at] / whole_us
    total_us = sum(profile_us.values())
    basis = (
        f"Times are measured, before fusing: {total_us / 1000:,.4g} ms a run in stock ONNX Runtime "
        f"{onnxruntime.__version__} on one thread of this CPU, by its profiler, on random weights and inputs."
    )
    if imported.composites:
        basis += " The time of a composite op, such as Attention, is split among its parts by an estimate."
    return Times(times_us, total_us, True, basis)


def at_sizes(tensor: TensorType, sizes: Mapping[str, int]) -> TensorType:
    return TensorType(tensor.dtype, tuple(size_of(dim, sizes) for dim in tensor.shape))


def _bytes_of(graph: Graph, values: Sequence[str]) -> int:
    tensors = [at_sizes(graph.types[value], graph.sizes) for value in values if value in graph.types]
    return sum(t.nbytes if t.dtype in DTYPES else t.elements for t in tensors)
