"""Times rules again on this device, and revokes those that lose."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from discovery.feedback.retime import Retimed, costliest, retime
from discovery.mining.mine import Mined, mine
from fusemine.approval.rules_in_use import Warn, revoke
from fusemine.workspace import shipped
from fusemine.workspace.mined_models import MinedModel, mined_models
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.label import DeviceInfo
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.progress import Progress
from opgraph.pytorch.pt2_files import is_pt2
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule

DEFAULT_BUDGET_S = 180.0


@dataclass(frozen=True)
class Measured:
    device: DeviceInfo
    rules: tuple[Retimed, ...]
    revoked: tuple[Rule, ...]
    version: int | None
    """Of the library, if this changed it."""


def measure(
    workspace: Workspace,
    rules: Sequence[Rule],
    *,
    revoking: bool,
    target: str,
    threads: int,
    gpu: int,
    budget_s: float | None,
    progress: Progress,
    warn: Warn,
) -> Measured:
    """`rules` are for `target`."""
    budget_s = DEFAULT_BUDGET_S if budget_s is None else budget_s
    if not 0 < budget_s < math.inf:
        raise FusemineError(f"budget {budget_s:g}: --measure takes a finite number of seconds above 0")
    workspace.create()
    with workspace.cache() as cache_dir, LabelStore(workspace.labels) as store:
        device = open_device(target, threads, gpu, cache_dir)
        warn(f"Measuring on {device.info}, for up to {budget_s:g} s.")
        chosen = costliest(rules, _mined(workspace, target, cache_dir, progress, warn))
        if unmatched := [
            rule for rule in rules if not chosen[rule.id] and (rule.rewrite != "keep" or rule.overrules)
        ]:
            chosen |= costliest(unmatched, _labelled(store, target))
        retimed = retime(rules, chosen, device, store, budget_s, progress)
    losers = [each for each in retimed if each.loses and revoking]
    evidence = {
        each.rule.id: f"It lost when timed again on {device.info}: {each.record}, and then {each.repeat}."
        for each in losers
    }
    version = revoke(workspace, evidence, warn) if losers else None
    return Measured(device.info, tuple(retimed), tuple(each.rule for each in losers), version)


def _mined(workspace: Workspace, target: str, cache_dir: Path, progress: Progress, warn: Warn) -> list[Mined]:
    by_dims = defaultdict(list)
    models = mined_models(workspace, warn)
    if TARGETS[target].compiler:
        models = [model for model in models if is_pt2(model.path)] or [MinedModel(shipped.PROGRAMS, {})]
    for model in models:
        by_dims[tuple(sorted(model.dims.items()))].append(model.path)
    found: dict[str, Mined] = {}
    for dims, paths in by_dims.items():
        mining = mine(paths, dict(dims), target=target, cache_dir=cache_dir, progress=progress)
        for bad in mining.skipped:
            warn(bad.reason)
        found |= {each.sample.key: each for each in (*mining.patterns, *mining.merges, *mining.single_ops)}
    return list(found.values())


def _labelled(store: LabelStore, target: str) -> Iterator[Mined]:
    """The samples of the stored labels: a rule may have come from imported ones, or from sweeps alone."""
    origins = store.origins()
    for device in store.devices(target):
        for label in store.labels(device):
            if found := origins.pop(label.sample.key, None):
                yield Mined(label.sample, tuple(found))
