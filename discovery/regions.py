"""Region speedup: op-by-op time over time under the rules, from labels alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from discovery.merges import fusable_edges
from discovery.miner import Model
from discovery.ordering import MAX_ELEMENTS, elements_in
from gpu_profiler.labels import Label
from opgraph.sample import Sample, sample_of
from rule_export.engine import plan_graph
from rule_export.rules import Rule


@dataclass(frozen=True)
class Region:
    """One occurrence of a region of two ops or more, in the graph that the runtime would run."""

    model: Model
    node_names: frozenset[str]
    kernels: tuple[Sample, ...]
    """Each kernel of the rules' plan, against its ops one by one."""


def regions_of(model: Model, rules: Sequence[Rule], target: str) -> list[Region]:
    graph = model.optimised or model.graph
    kernels = plan_graph(graph, rules, target).order
    regions = []
    for nodes in sorted(nx.connected_components(nx.Graph(fusable_edges(graph))), key=min):
        inside = [kernel for kernel in kernels if kernel[0] in nodes]
        samples = tuple(sample_of(graph, [(at,) for at in kernel]) for kernel in inside)
        regions.append(Region(model, frozenset(graph.nodes[at].name for at in nodes), samples))
    return regions


def samples_to_measure(regions: Iterable[Region]) -> list[Sample]:
    """The cheapest regions come first, so that a short budget completes the most."""
    cheapest_first = sorted(regions, key=lambda region: sum(map(elements_in, region.kernels)))
    return [
        sample
        for region in cheapest_first
        for sample in region.kernels
        if elements_in(sample) <= MAX_ELEMENTS
    ]


def measured(regions: Iterable[Region], labels: Mapping[str, Label]) -> list[Region]:
    return [region for region in regions if all(sample.key in labels for sample in region.kernels)]


def speedup(regions: Iterable[Region], labels: Mapping[str, Label]) -> float:
    """An op that stays alone is our own kernel on both sides, whether or not a rule takes it over."""
    kernels = [labels[sample.key] for region in regions for sample in region.kernels]
    op_by_op_us = sum(label.fused_us if label.sample.is_takeover else label.unfused_us for label in kernels)
    return op_by_op_us / sum(label.fused_us for label in kernels)
