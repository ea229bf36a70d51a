"""Region speedup: op-by-op time over time under the rules, from labels alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from discovery.evaluation.policies.plan_space import PlanSpace
from discovery.evaluation.policies.registry import rules_policy
from discovery.evaluation.regions import Region, graph_of, regions_in
from discovery.metrics.results import RegionSpeedup
from discovery.mining.mine import Mining, Model
from discovery.sampling.label_source import Source
from discovery.sampling.queue import MAX_ELEMENTS, elements_in
from gpu_profiler.labels.label import Label
from gpu_profiler.measure.batches import RemoteDevice
from gpu_profiler.measure.timer_lock import timer_lock
from hostutil.errors import FusemineError
from opgraph.fusion.sample import Sample, sample_of
from opgraph.ops.kinds import VENDORED
from rule_export.language.ast import Rule

_SHARE_OF_BUDGET_LEFT = 0.2
"""The rest is for profiling the models, and for the comparison with other policies."""


@dataclass(frozen=True)
class Planned:
    region: Region
    kernels: tuple[Sample, ...]
    """Each kernel of the rules' plan, against its ops one by one."""


def region_speedup(
    mining: Mining, trained_on: frozenset[str], rules: Sequence[Rule], source: Source
) -> RegionSpeedup | None:
    """None unless most of the regions have their labels: a few would not speak for the others."""
    held_out = [model for model in mining.models if model.architecture not in trained_on]
    models = held_out or mining.models
    planned = planned_regions(models, rules, mining.target)
    labels = source.labels_for(_cheapest_first(planned), "measuring regions", _SHARE_OF_BUDGET_LEFT)
    measured = [each for each in planned if all(sample.key in labels for sample in each.kernels)]
    places, measured_places = (sum(each.region.count for each in some) for some in (planned, measured))
    if 2 * measured_places <= places:
        return None
    return RegionSpeedup(
        speedup=_speedup(measured, labels),
        models=tuple(model.name for model in models),
        held_out=bool(held_out),
        regions=places,
        measured_regions=measured_places,
        time_share=_time_share(mining, models, [each.region for each in measured], source),
    )


def planned_regions(models: Iterable[Model], rules: Sequence[Rule], target: str) -> list[Planned]:
    """The regions between matmuls and convs, as `evaluate` has them."""
    policy = rules_policy(rules)

    def kernels(region: Region) -> tuple[Sample, ...]:
        plan = policy(PlanSpace(region.group, target))
        return tuple(sample_of(region.group, [(at,) for at in nodes]) for nodes in plan)

    return [Planned(region, kernels(region)) for region in regions_in(models)]


def _cheapest_first(planned: Iterable[Planned]) -> list[Sample]:
    """So that a short budget completes the most regions."""
    ordered = sorted(planned, key=lambda each: sum(map(elements_in, each.kernels)))
    return [sample for each in ordered for sample in each.kernels if elements_in(sample) <= MAX_ELEMENTS]


def _speedup(planned: Iterable[Planned], labels: Mapping[str, Label]) -> float:
    op_by_op_us = ruled_us = 0.0
    for each in planned:
        for label in (labels[sample.key] for sample in each.kernels):
            alone_us = _alone_us(label) if label.sample.is_takeover else None
            op_by_op_us += each.region.count * (alone_us or label.unfused_us)
            ruled_us += each.region.count * (alone_us or label.fused_us)
    return op_by_op_us / ruled_us


def _alone_us(label: Label) -> float:
    """An op that stays alone runs alike on both sides, whether or not a rule takes it over."""
    return label.unfused_us if label.sample.group.nodes[0].kind in VENDORED else label.fused_us


def _time_share(
    mining: Mining, models: Sequence[Model], regions: Sequence[Region], source: Source
) -> float | None:
    """None unless ONNX Runtime could run every one of the models before the budget ran out."""
    from ort_backend.bench.bench import node_times_us  # Loads ONNX Runtime.

    if isinstance(source.device, RemoteDevice):  # The models would run here, and not on the device.
        return None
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
        places = (place for region in regions if region.model is model for place in region.places)
        inside = {graph_of(model).nodes[at].name for place in places for at in place}
        inside_us += sum(time_us for name, time_us in times_us.items() if name in inside)
        total_us += sum(times_us.values())
    return inside_us / total_us if total_us else None
