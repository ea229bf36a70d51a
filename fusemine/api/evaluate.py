"""An evaluation in a workspace: pick the device and the policies, and let the evaluator time their plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from discovery.evaluation.evaluator import Evaluator
from discovery.evaluation.learned_policies import (
    LearnedPolicies,
    as_given,
    coverage_of,
    leaving_each_out,
    seen_shares,
)
from discovery.evaluation.report import Report
from discovery.evaluation.timing_store import PlanStore
from discovery.mining.mine import Mining, mine
from discovery.sampling.label_source import MIN_LABELS, Source, stored_source
from discovery.starter import Pool
from fusemine.api.budget import checked_budget_s
from fusemine.approval.rules_in_use import RulesInUse, rules_in_use
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import backend_of, open_device, pick_target
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.labels.parquet import import_labels
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.progress import Progress
from opgraph.files.find_models import find_models

DEFAULT_BUDGET_S = 480.0


@dataclass(frozen=True)
class Evaluated:
    mining: Mining
    report: Report
    description: str
    """In words, the rules that were judged."""
    rules: int
    """With architectures left out, the most that any was planned with."""
    held_out: bool
    seen: Mapping[str, float]
    """For each model that the rules may have learned from, the share of its merges that have a label."""
    coverage: float | None
    coverage_by_model: Mapping[str, float]


def evaluate(
    workspace: Workspace,
    models: Sequence[Path] | None,
    dims: Mapping[str, int],
    *,
    target: str,
    budget_s: float | None,
    threads: int,
    gpu: int,
    rules_file: Path | None,
    starter: bool,
    seed: int,
    progress: Progress,
    tell: Callable[[str], None],
) -> Evaluated:
    """On the zoo each architecture is left out in turn, unless particular rules are asked for."""
    budget_s = checked_budget_s(budget_s, DEFAULT_BUDGET_S)
    held_out = not models and not rules_file and starter
    find_models(models := models or [shipped.ZOO])
    given = None if held_out else rules_in_use(workspace, rules_file, starter, tell)
    workspace.create()
    with (
        workspace.cache() as cache,
        LabelStore(workspace.labels) as labels,
        PlanStore(workspace.plans) as plans,
    ):
        target = pick_target(target, tell)
        if budget_s or backend_of(target).runs_on_host:
            device = open_device(target, threads, gpu, cache)
            info: DeviceInfo | None = device.info
        else:
            # The timings may have come home from another machine's GPU.
            device, info = None, max(labels.devices(target), key=plans.count, default=None)
        if info is None or not (budget_s or plans.count(info)):
            raise FusemineError(
                f"{workspace.root} holds no timed plans for {info or target}. Give a --budget."
            )
        if budget_s:
            tell(f"Measuring on {info}, for up to {budget_s:g} s.")
        mining = mine(models, dims, target=target, cache_dir=cache, progress=progress)
        evaluated, description, seen = _evaluated(mining, given, labels, info, seed, progress)
        evaluator = Evaluator(mining.models, plans, info, device, progress)
        try:
            report = evaluator.judge(evaluated.policies, budget_s, seed)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                f"The timings so far are in {plans.path}; the same command goes on from there."
            )
            raise
    rules = max(map(len, evaluated.rules.values()))
    return Evaluated(
        mining, report, description, rules, held_out, seen, *coverage_of(mining, evaluated.rules)
    )


def _evaluated(
    mining: Mining,
    given: RulesInUse | None,
    labels: LabelStore,
    info: DeviceInfo,
    seed: int,
    progress: Progress,
) -> tuple[LearnedPolicies, str, dict[str, float]]:
    files = shipped.label_files(info.target)
    if given is None:
        own = _source(labels, info, files)
        whose = "the shipped labels" if own.shipped else "the workspace's labels"
        devices = " and ".join(map(str, own.devices if isinstance(own, Pool) else [own.info]))
        description = f"starter rules learned without each architecture, from {whose} of {devices}"
        return leaving_each_out(mining, own, seed, progress), description, {}
    source = None
    with suppress(FusemineError):  # Without labels there is no classifier, and the rules can still be judged.
        source = _source(labels, info, files)
    evaluated = as_given(mining, given.rules, given.starter, source, seed)
    with LabelStore() as came_with:
        # Where a file's rules came from is unknown, so any label may be behind them.
        for file in files if given.starter or given.rules else ():
            import_labels(came_with, file)
        seen = seen_shares(mining, [came_with, labels] if given.rules else [came_with])
    return evaluated, given.description, {name: share for name, share in seen.items() if share}


def _source(labels: LabelStore, info: DeviceInfo, shipped_files: Sequence[Path]) -> Source:
    """The labels of this very device, or else the workspace's of another, or else all the shipped ones."""
    if labels.devices().get(info, 0) >= MIN_LABELS:
        return Source(labels, info)
    enough = max(labels.devices(info.target).values(), default=0) >= MIN_LABELS
    source = stored_source(labels if enough else LabelStore(), info.target, shipped_files)
    return Pool(source.store, source.info, shipped=True) if source.shipped else source
