"""Runs the regression and coverage gates in a workspace: on its models, its labels and this device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from discovery.evaluation.timing_store import PlanStore
from discovery.gates.compiler_plans import CompilerPlans
from discovery.gates.coverage import Coverage
from discovery.gates.device_timer import DeviceTimer
from discovery.gates.label_timer import LabelTimer
from discovery.gates.matched_labels import Labelled
from discovery.gates.plan_diff import Model, Plans
from discovery.gates.regression import Proposal, Regression
from discovery.gates.result import COVERAGE, REGRESSION, GateResult, Results
from discovery.gates.timer import Timer
from discovery.sampling.label_source import stored_source
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace import shipped
from fusemine.workspace.mined_models import FILE_NAME, mined_models
from fusemine.workspace.starter_rules import starter_rules
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import backend_of, open_device
from gpu_profiler.labels.store import LabelStore
from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from opgraph.files.find_models import find_models
from opgraph.pytorch.pt2_files import is_pt2
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule
from rule_export.library.library import Library

_MOST_MINED = 50
"""Each model is planned several times, and its graph is held meanwhile."""


def run_gates(
    workspace: Workspace,
    rules: Collection[Rule],
    library: Collection[Rule],
    replaces: Mapping[str, Collection[Rule]],
    warn: Callable[[str], None],
) -> Results:
    """The order of `rules` has no say. Progress goes to standard error."""
    results: Results = {}
    for target in sorted({rule.target for rule in rules}):
        held, new = (frozenset(rule for rule in some if rule.target == target) for some in (library, rules))
        try:
            results |= _gate(workspace, target, Proposal(held, new, replaces), warn)
        except FusemineError as error:
            results |= {rule.id: (GateResult(REGRESSION, None, str(error)),) for rule in new}
    return results


def labels_for(workspace: Workspace, target: str) -> Labelled:
    """Those that a discovery would learn from without measuring."""
    with LabelStore(workspace.labels if workspace.labels.exists() else None) as store:
        try:
            source = stored_source(store, target, shipped.label_files(target))
        except FusemineError:
            if store.devices(target):
                raise
            return Labelled()
        labelled = Labelled(source.store, source.info)
        if source.shipped:  # A kernel that was wrong here is wrong, whoever's labels stand in.
            own = (failure for device in store.devices(target) for failure in store.failures(device))
            labelled.failures = [*labelled.failures, *own]
        return labelled


def _gate(workspace: Workspace, target: str, proposal: Proposal, warn: Callable[[str], None]) -> Results:
    backend_of(target).require_tools()  # Every command tries again, so this must fail before anything slow.
    models = _models(workspace, target, warn)
    revoked = Library(workspace.library).revoked_starters()
    starter = [rule for rule in starter_rules() if rule.id not in revoked]
    with workspace.cache() as cache, ProgressLine() as progress:
        progress("gates, reading labels", 0, 1, "")
        labelled = labels_for(workspace, target)
        plans = (CompilerPlans if TARGETS[target].compiler else Plans)(
            models, target, starter, cache, progress
        )
        with _timer(plans, labelled, cache, progress) as timer:
            regression = Regression(proposal, plans, timer, labelled)
            regression.run()
            sound = [rule for rule, result in regression.results.items() if result.passed]
            coverage = Coverage(proposal, plans, timer, labelled, regression.places).run(sound)
    for why in plans.unread.values():
        warn(f"The gates left a model out: {why}")
    if compiler := TARGETS[target].compiler:
        repeats = GateResult(
            COVERAGE, False, f"it adds nothing: {compiler} fuses by default, and takes only `keep`"
        )
        coverage |= {rule: repeats for rule in proposal.rules if not rule.overrules}
    return {rule.id: (regression.results[rule], coverage[rule]) for rule in proposal.rules}


@contextmanager
def _timer(plans: Plans, labelled: Labelled, cache: Path, progress: ProgressLine) -> Iterator[Timer]:
    if backend_of(plans.target).runs_on_host:
        threads = min(labelled.device.threads, usable_cores()) if labelled.device else 1
        with PlanStore(cache / "gates.sqlite") as store:
            yield DeviceTimer(open_device(plans.target, threads, 0, cache), store, cache, progress)
    elif labelled.device:
        yield LabelTimer(labelled, plans)
    else:
        raise FusemineError(
            f"there are no {plans.target} labels. Run `fusemine profile` on a GPU, "
            "and bring its labels in with `fusemine labels import FILE`."
        )


def _models(workspace: Workspace, target: str, warn: Callable[[str], None]) -> list[Model]:
    """The zoo's core or what stands in for it, and the models outside the zoo that the workspace mined."""
    named = workspace.regression_models
    paths = find_models(shipped.ZOO_CORE if named is None else named)
    mined = mined_models(workspace, warn) if (workspace.root / FILE_NAME).exists() else []
    if TARGETS[target].compiler:
        paths = list(filter(is_pt2, paths)) or find_models([shipped.PROGRAMS])
        mined = [model for model in mined if is_pt2(model.path)]
    found = {(path.resolve(), ()): None for path in paths}
    mined = [m for m in mined if m.path.parent != shipped.ZOO.resolve() or (named is None and m.dims)]
    mined = [model for model in mined if model.dims or (model.path.resolve(), ()) not in found]
    if (count := len(mined)) > _MOST_MINED:
        mined = [mined[at * count // _MOST_MINED] for at in range(_MOST_MINED)]
        warn(
            f"The gates use {_MOST_MINED} of the {count:,} mined models. To check others too, "
            f"name them as regression_models in {workspace.root / 'workspace.json'}."
        )
    sized = [*found, *((model.path.resolve(), tuple(sorted(model.dims.items()))) for model in mined)]
    return [Model(path.stem, path, dict(dims)) for path, dims in dict.fromkeys(sized)]
