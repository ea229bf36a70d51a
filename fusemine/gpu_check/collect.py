"""The steps that bring home what `discover` and `evaluate` need. Only they need ONNX."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from fusemine.gpu_check.findings import Finding, failure
from fusemine.gpu_check.isolation import Setting
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace.workspace import Workspace
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.failures import whole_failure
from hostutil.progress import Progress

if TYPE_CHECKING:
    from discovery.mining.mine import Mining

_WIND_DOWN_S = 8
"""Left at the end of a step, for the last batch and for counting."""
_REPORTING_SHARE = 0.1
"""Of the time for plans, what is left for the count of the regions that were judged."""


def label_models(setting: Setting) -> Iterator[Finding]:
    """The models' own samples, and their sweeps over sizes and types."""
    from discovery.sampling.label_budget import label

    device = setting.device
    with ProgressLine() as progress, LabelStore(Workspace.at(setting.folder).labels) as store:
        mining = _mined(setting, progress)
        for skipped in mining.skipped:
            yield failure(skipped.path.name, skipped.reason)
        counts = label(mining, device, store, max(0.0, setting.left_s - _WIND_DOWN_S), progress)
        faults = store.failures(device.info)
    rate = counts.measured / max(counts.elapsed_s, 1e-3)
    yield Finding(f"{len(mining.models)} models", {**asdict(counts), "labels_per_s": rate})
    for fault in {fault.kind: fault for fault in faults}.values():
        ops = " ".join(node.op for node in fault.sample.group.nodes)
        yield replace(
            failure(f"{fault.kind}, such as {ops}", fault.message), details=whole_failure(fault, device)
        )


def time_regions(setting: Setting) -> Iterator[Finding]:
    """For the models' regions: the baselines' plans, those that rules may give, and a search for the best."""
    from discovery.evaluation.evaluator import Evaluator
    from discovery.evaluation.timing_store import PlanStore
    from fusemine.gpu_check.likely_policies import likely_policies
    from rule_export.planner.rule_policy import RulePolicy

    device, workspace = setting.device, Workspace.at(setting.folder)
    with (
        ProgressLine() as progress,
        LabelStore(workspace.labels) as labels,
        PlanStore(workspace.plans) as plans,
    ):
        policies = likely_policies(labels.labels(device.info))
        if setting.rules:
            policies["given"] = RulePolicy(setting.rules, device.info.target)
        evaluator = Evaluator(_mined(setting, progress).models, plans, device.info, device, progress)
        # Planning what an earlier run timed is charged to no budget, so it comes before the time is reckoned.
        evaluator.judge(policies, 0)
        report = evaluator.judge(policies, max(0.0, setting.left_s * (1 - _REPORTING_SHARE) - _WIND_DOWN_S))
        yield Finding("plans", {"measured": report.measured, "stored": plans.count(device.info)})
    if not report.roofline:
        yield failure("the roofline's probes", "they failed or were not reached, so no region was timed")
    for title, reach in (("between matmuls", report.plain_reach), ("with matmuls", report.dense_reach)):
        figures = {
            "regions": reach.regions,
            "judged": reach.judged,
            "percent_of_time": 100 * reach.estimated_time_share,
        }
        yield Finding(f"regions {title}", figures, "; ".join(f"not timed: {x}" for x in reach.failures[:1]))


def _mined(setting: Setting, progress: Progress) -> Mining:
    from discovery.mining.mine import mine

    return mine(
        setting.models,
        target=setting.device.info.target,
        cache_dir=setting.device.cache_dir,
        progress=progress,
    )
