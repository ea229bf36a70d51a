"""Region speedup: op-by-op time over time under the rules, from labels alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from discovery.merges import plain_edges
from discovery.miner import Mining, Model
from discovery.ordering import MAX_ELEMENTS, elements_in
from discovery.results import RegionSpeedup
from discovery.sources import Source
from featurize.classes import PLAIN
from gpu_profiler.labels import Label
from gpu_profiler.timer_lock import timer_lock
from kernelgen.lowering import lowers_to_strides
from opgraph.errors import FusemineError
from opgraph.sample import Sample, sample_of
from rule_export.engine import plan_graph
from rule_export.rules import Rule

_SHARE_OF_BUDGET_LEFT = 0.65
"""The rest is for profiling the models."""


@dataclass(frozen=True)
class Region:
    """One occurrence of a region of two ops or more, in the graph that the runtime would run."""

    model: Model
    node_names: frozenset[str]
    kernels: tuple[Sample, ...]
    """Each kernel of the rules' plan, against its ops one by one."""


def region_speedup(
    mining: Mining, trained_on: frozenset[str], rules: Sequence[Rule], source: Source
) -> RegionSpeedup | None:
    """None unless most of the regions have their labels: a few would not speak for the others."""
    held_out = [model for model in mining.models if model.architecture not in trained_on]
    models = held_out or mining.models
    regions = [region for model in models for region in regions_of(model, rules, mining.target)]
    labels = source.labels_for(_cheapest_first(regions), "measuring regions", _SHARE_OF_BUDGET_LEFT)
    measured = [region for region in regions if all(sample.key in labels for sample in region.kernels)]
    if 2 * len(measured) <= len(regions):
        return None
    return RegionSpeedup(
        speedup=_speedup(measured, labels),
        models=tuple(model.name for model in models),
        held_out=bool(held_out),
        regions=len(regions),
        measured_regions=len(measured),
        time_share=_time_share(mining, models, measured, source),
    )


def regions_of(model: Model, rules: Sequence[Rule], target: str) -> list[Region]:
    """Regions end at matmuls, convs, windows and gathers. A kernel that fuses one is a region by itself."""
    graph = model.optimised or model.graph
    kernels = plan_graph(graph, rules, target, buildable=lowers_to_strides).order
    plain = [kernel for kernel in kernels if all(graph.nodes[at].kind in PLAIN for at in kernel)]
    kernel_of = {at: kernel for kernel in plain for at in kernel}
    linked = nx.Graph(
        (kernel_of[a], kernel_of[b]) for a, b in plain_edges(graph) if {a, b} <= kernel_of.keys()
    )
    linked.add_nodes_from(kernel for kernel in kernels if len(kernel) > 1)
    return [
        Region(
            model,
            frozenset(graph.nodes[at].name for kernel in members for at in kernel),
            tuple(sample_of(graph, [(at,) for at in kernel]) for kernel in members),
        )
        for members in sorted(map(sorted, nx.connected_components(linked)))
    ]


def _cheapest_first(regions: Iterable[Region]) -> list[Sample]:
    """So that a short budget completes the most regions."""
    ordered = sorted(regions, key=lambda region: sum(map(elements_in, region.kernels)))
    return [sample for region in ordered for sample in region.kernels if elements_in(sample) <= MAX_ELEMENTS]


def _speedup(regions: Iterable[Region], labels: Mapping[str, Label]) -> float:
    """An op that stays alone is our own kernel on both sides, whether or not a rule takes it over."""
    kernels = [labels[sample.key] for region in regions for sample in region.kernels]
    op_by_op_us = sum(label.fused_us if label.sample.is_takeover else label.unfused_us for label in kernels)
    return op_by_op_us / sum(label.fused_us for label in kernels)


def _time_share(
    mining: Mining, models: Sequence[Model], regions: Sequence[Region], source: Source
) -> float | None:
    """None unless ONNX Runtime could run every one of the models before the budget ran out."""
    from ort_backend.benching import node_times_us  # Loads ONNX Runtime.

    inside_us = total_us = 0.0
    for done, model in enumerate(models):
        if not (source.device and source.left_s > 0 and model.optimised and mining.cache_dir):
            return None
        source.progress("profiling models", done, len(models), model.name)
        try:
            with timer_lock(source.device.lock_name), source.spending():
                times_us = node_times_us(model.path, mining.dims, mining.cache_dir, source.info.threads)
        except FusemineError:
            return None
        inside = {name for region in regions if region.model is model for name in region.node_names}
        inside_us += sum(time_us for name, time_us in times_us.items() if name in inside)
        total_us += sum(times_us.values())
    return inside_us / total_us if total_us else None
