"""A discovery in a workspace: pick the device, mine, label, learn, and queue the candidates."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from discovery.mining.mine import Mining, mine
from discovery.review.mlflow_store import Store
from discovery.sampling.label_budget import DEFAULT_BUDGET_S
from fusemine.api.budget import checked_budget_s
from fusemine.cluster.mining import spread
from fusemine.cluster.timing import pick_device
from fusemine.cluster.worker_tasks import Wanted
from fusemine.cluster.workers import join
from fusemine.terminal.console import count
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.registry import open_device, pick_target, targets_for
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from hostutil.atomic_files import write_atomically
from hostutil.progress import Progress, silent
from opgraph.files.find_models import find_models
from opgraph.files.read_model import model_bytes
from opgraph.pytorch.modules import TorchModel, as_file, as_program, is_torch_model
from opgraph.targets import DEFAULT_TARGET, TARGETS

if TYPE_CHECKING:
    from discovery.metrics.results import Discovery
    from rule_export.language.ast import Rule

_Model = str | os.PathLike[str] | TorchModel

_log = logging.getLogger("fusemine")


@dataclass(frozen=True)
class Discovered:
    """A figure that was not measured is None."""

    target: str
    device: str
    """The device that the labels describe."""
    samples: int
    wins: int
    ties: int
    losses: int
    failures: int
    auc: float | None
    """The classifier's, on held-out labels."""
    candidates: tuple[Rule, ...]
    """Best first. They wait in MLflow for a person's decision."""
    changes: Mapping[str, tuple[str, ...]]
    """Against earlier discoveries, the ids of the `new`, `changed`, `kept` and `unsupported` rules."""
    coverage: float
    precision: float | None
    speedup: float | None
    """Region speedup, which is not a whole model's."""
    tracking_uri: str
    notes: tuple[str, ...]
    """What to know before trusting the figures."""
    noisy: int = 0
    """How many of the labels are marked, because other work disturbed their timing."""
    fidelity: float | None = None
    """How far the rules decide held-out labels as the classifier does, by what a wrong decision costs."""
    prior_labels: int = 0
    """The shipped labels that were learned from beside the device's own."""
    prior_share: float = 0.0
    """Their share of all the training weight."""

    @staticmethod
    def of(found: Discovery, tracking_uri: str, noisy: int = 0) -> Discovered:
        return Discovered(
            target=found.target,
            device=str(found.device),
            samples=found.samples,
            wins=found.wins,
            ties=found.ties,
            losses=found.losses,
            failures=found.counts.failures,
            auc=found.training.auc,
            candidates=tuple(candidate.rule for candidate in found.candidates),
            changes={
                **{
                    change: tuple(c.rule.id for c in found.candidates if c.change == change)
                    for change in ("new", "changed", "kept")
                },
                "unsupported": tuple(rule.id for rule in found.unsupported),
            },
            coverage=found.coverage,
            precision=found.precision,
            speedup=found.speedup,
            tracking_uri=tracking_uri,
            notes=(*(bad.reason for bad in found.mining.skipped), *found.mining.notes, *found.notes),
            noisy=noisy,
            fidelity=found.fidelity,
            prior_labels=found.prior_labels,
            prior_share=found.prior_share,
        )


@dataclass(frozen=True)
class Prepared:
    """All that labelling and learning start from."""

    workspace: Workspace
    mining: Mining
    labels: LabelStore
    device: Device[Any] | None
    """None when the budget is 0."""
    budget_s: float

    def discover(self, seed: int, progress: Progress) -> tuple[Discovery, Discovered]:
        # Labelling alone must run without XGBoost and MLflow.
        from discovery import pipeline
        from discovery.evaluation.timing_store import PlanStore
        from discovery.review.log_runs import log_discovery
        from fusemine.approval.reopen import reopen, turned_down
        from fusemine.approval.sync_decisions import update_library
        from fusemine.workspace.mined_models import record_models
        from rule_export.library.library import Library

        record_models(self.workspace, [model.path for model in self.mining.models], self.mining.dims)
        store = Store(self.workspace.mlflow)
        with PlanStore(self.workspace.plans) as plans:
            found = pipeline.discover(
                self.mining,
                self.labels,
                self.device,
                budget_s=self.budget_s,
                seed=seed,
                shipped_labels=shipped.label_files(self.mining.target),
                earlier=self._earlier_rules(store),
                turned_down=turned_down(self.workspace),
                plans=plans,
                progress=progress,
            )
        try:
            reopen(self.workspace, found.reopened)
        finally:
            # If a team's server is lost, this still keeps the candidates in the workspace.
            log_discovery(store, found, progress, library=Library(self.workspace.library).rules())
        update_library(self.workspace, lambda _: None, gates=False)  # The library may hold a new candidate.
        return found, Discovered.of(found, store.tracking_uri, len(self.labels.noisy_keys(found.device)))

    def _earlier_rules(self, store: Store) -> list[Rule]:
        """Rejected ones too, or a near copy of each would be queued."""
        from discovery.review.queue import read_queue
        from discovery.review.run_tags import PENDING

        entries = (entry for entry in read_queue(store) if not (entry.outdated and entry.status == PENDING))
        return sorted((entry.rule for entry in entries if entry.rule), key=lambda rule: rule.id)


def discover(
    models: _Model | Iterable[_Model] = (),
    *,
    example_inputs: object = None,
    dynamic_shapes: object = None,
    target: str = "auto",
    budget_s: float | None = None,
    seed: int = 0,
    dims: Mapping[str, int] | None = None,
    threads: int = 1,
    device: int = 0,
    workspace: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
) -> Discovered:
    """What `fusemine discover` does. `models` are files or folders, and none means the zoo.

    A model may also be an `ExportedProgram`, or an `nn.Module` with the arguments that `apply` takes for one.
    `scheduler` is the address of a Dask scheduler, whose workers then mine, compile and time.
    """
    home = Workspace.at(workspace)
    Store(home.mlflow).check()
    # A `Sequential` is one model, though it has items.
    is_several = isinstance(models, Iterable) and not (isinstance(models, str) or is_torch_model(models))
    listed = cast(Iterable[_Model], models if is_several else [models])
    paths = [_lasting_file(model, example_inputs, dynamic_shapes, home, target) for model in listed]
    with prepare(home, paths, dims or {}, target, budget_s, threads, device, scheduler=scheduler) as prepared:
        return prepared.discover(seed, silent)[1]


def _lasting_file(
    model: _Model, example_inputs: object, dynamic_shapes: object, workspace: Workspace, target: str
) -> Path:
    """The gates read a mined model again, so the workspace keeps an object's graph, without its weights."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if target in TARGETS and TARGETS[target].compiler:
        name, graph = f"{type(model).__name__}.pt2", as_program(model, example_inputs, dynamic_shapes)
    else:
        with as_file(model, example_inputs, dynamic_shapes) as (path, _):
            name, graph = path.name, model_bytes(path)
    workspace.create()
    with workspace.cache():
        kept = workspace.root / "cache" / "modules" / hashlib.sha256(graph).hexdigest()[:12] / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, graph)
    return kept


@contextmanager
def prepare(
    workspace: Workspace,
    models: Sequence[Path] | None,
    dims: Mapping[str, int],
    target: str,
    budget_s: float | None,
    threads: int,
    gpu: int,
    progress: Progress = silent,
    tell: Callable[[str], None] = _log.info,
    scheduler: str | None = None,
) -> Iterator[Prepared]:
    """What can fail quickly comes first: a missing model, compiler, GPU or cluster."""
    budget_s = checked_budget_s(budget_s, DEFAULT_BUDGET_S)
    find_models(models or ())
    workspace.create()
    wanted = Wanted(targets_for(target) if budget_s else (), threads, gpu)
    with (
        workspace.cache() as cache,
        LabelStore(workspace.labels) as labels,
        join(scheduler, wanted, tell) as worker_pool,
    ):
        if target == "auto" and not budget_s:
            target = next((info.target for info in labels.devices()), DEFAULT_TARGET)
            tell(f"Target auto picked {target}: nothing is measured, and most labels at hand are for it.")
        device: Device[Any] | None = None
        if budget_s and worker_pool:
            device = pick_device(worker_pool, target, labels.devices())
        elif budget_s:
            device = open_device(pick_target(target, tell), threads, gpu, cache)
        target = device.info.target if device else pick_target(target, tell)
        if device:
            tell(f"Measuring on {device.info}, for up to {budget_s:g} s.")
        try:
            with spread(worker_pool) as workers:
                mining = mine(
                    models or [shipped.models_for(target)],
                    dims,
                    target=target,
                    cache_dir=cache,
                    progress=progress,
                    **workers,
                )
            yield Prepared(workspace, mining, labels, device, budget_s)
        except KeyboardInterrupt as interrupt:
            kept = count(sum(labels.devices().values()), "label")
            interrupt.add_note(f"Kept {kept} in {workspace.root}; the same command goes on from there.")
            raise
