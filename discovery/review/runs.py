"""Logs a discovery to MLflow: one run for the whole, and one for each new candidate."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from discovery.evaluation.tracking import log_comparison
from discovery.progress import Progress, silent
from discovery.results import Candidate, Discovery
from discovery.review.notes import candidate_note, discovery_note
from discovery.review.plots import plots_of
from discovery.review.queue import ID_PARAM, OUTDATED_TAG, PENDING, rule_file, runs_by_id, status_of
from discovery.review.store import CANDIDATES, DISCOVERIES, Store
from rule_export.library import write_atomically
from rule_export.printer import format_guard, format_pattern, format_rules

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_NOTE_TAG = "mlflow.note.content"
_MAX_PARAM_CHARS = 6000
_QUEUE_DECIMALS = 4
_LAST_RANK = 999
_STAGE = "logging to MLflow"


def log_discovery(store: Store, discovery: Discovery, progress: Progress = silent) -> None:
    """A candidate that is queued already gets the new figures, unless it has been decided."""
    total = len(discovery.candidates)
    progress(_STAGE, 0, total, "")
    with store.client() as client:
        page = _log_overview(client, store.experiment(client, DISCOVERIES), discovery)
        experiment = store.experiment(client, CANDIDATES)
        queued = runs_by_id(client)
        for rank, candidate in enumerate(discovery.candidates, start=1):
            rule = candidate.rule
            if rule.id not in queued:
                queued[rule.id] = [client.create_run(experiment, run_name=rule.name)]
            if status_of(queued[rule.id]) == PENDING:
                for run in queued[rule.id]:
                    _log_candidate(client, run, candidate, rank, discovery, page)
            progress(_STAGE, rank, total, "")
        _mark_outdated(client, queued, discovery)


def _mark_outdated(client: MlflowClient, queued: Mapping[str, Sequence[Run]], discovery: Discovery) -> None:
    """Such a rule goes to the end of the queue. Only a person takes it out of the library."""
    reasons = {rule.id: "no longer supported" for rule in discovery.unsupported}
    reasons |= {old.id: f"replaced by {c.rule.id}" for c in discovery.candidates for old in c.replaces}
    for rule_id, reason in reasons.items():
        for run in queued.get(rule_id, ()):
            client.set_tag(run.info.run_id, OUTDATED_TAG, reason)
            client.log_metric(run.info.run_id, "rank", _LAST_RANK)
    for run in (run for candidate in discovery.candidates for run in queued[candidate.rule.id]):
        if OUTDATED_TAG in run.data.tags:
            client.delete_tag(run.info.run_id, OUTDATED_TAG)


def _log_overview(client: MlflowClient, experiment: str, discovery: Discovery) -> str:
    """Gives the address of the run's page."""
    training, regions = discovery.training, discovery.regions
    name = f"{discovery.target} discovery, {time.strftime('%Y-%m-%d %H:%M')}"
    run = client.create_run(experiment, run_name=name).info.run_id
    plots = plots_of(training)
    for file, figure in plots.items():
        client.log_figure(run, figure, file)
    params = {
        **training.parameters,
        "target": discovery.target,
        "device": discovery.device,
        "fingerprint": discovery.device.fingerprint,
        "labels_from": "fusemine" if discovery.shipped_labels else "workspace",
        "seed": discovery.seed,
        "budget_s": discovery.budget_s,
        "models": ", ".join(model.name for model in discovery.mining.models),
        "split": training.split,
        "held_out": ", ".join(training.held_out),
    }
    metrics = {
        "samples": discovery.samples,
        "wins": discovery.wins,
        "ties": discovery.ties,
        "losses": discovery.losses,
        "auc": training.auc,
        "candidates": len(discovery.candidates),
        "coverage": discovery.coverage,
        "precision": discovery.precision,
        "loss_share": discovery.loss_share,
        "speedup": discovery.speedup,
        "regions_time_share": regions.time_share if regions else None,
    }
    curves = {name: [value] for name, value in metrics.items()}
    files = [*plots, *(log_comparison(client, run, discovery.comparison) if discovery.comparison else ())]
    note = discovery_note(discovery, (f"get-artifact?path={file}&run_uuid={run}" for file in files))
    losses = {"training_loss": training.training_loss, "held_out_loss": training.held_out_loss}
    _finish(client, run, params, {**curves, **losses}, {_NOTE_TAG: note})
    return f"#/experiments/{experiment}/runs/{run}"


def _log_candidate(
    client: MlflowClient, run: Run, candidate: Candidate, rank: int, discovery: Discovery, discovery_page: str
) -> None:
    rule = candidate.rule
    rule_file(run).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(rule_file(run), format_rules([rule]))
    # Params cannot change, so they hold only what the id covers, and keep its first spelling.
    params = {
        ID_PARAM: rule.id,
        "target": rule.target,
        "pattern": format_pattern(rule.pattern),
        "guard": format_guard(rule.guard),
        "rewrite": rule.rewrite,
    }
    metrics = {
        "rank": rank,
        "speedup": candidate.speedup,
        "worst_speedup": candidate.worst_speedup,
        "peak_memory": candidate.peak_memory,
        "op_by_op_speedup": candidate.op_by_op_speedup,
        "precision": candidate.precision,
        "loss_share": candidate.loss_share,
        "support": candidate.support,
        "coverage": candidate.coverage,
    }
    # No visible tag: a long one would push the page's button for adding `review` out of sight.
    tags = {"mlflow.runName": rule.name, _NOTE_TAG: candidate_note(candidate, discovery, discovery_page)}
    curves = {name: [round(value, _QUEUE_DECIMALS)] for name, value in metrics.items() if value is not None}
    _finish(client, run.info.run_id, {} if run.data.params else params, curves, tags)


def _finish(
    client: MlflowClient,
    run: str,
    params: Mapping[str, object],
    curves: Mapping[str, Iterable[float | None]],
    tags: Mapping[str, str],
) -> None:
    """A figure that was not measured is left out."""
    from mlflow.entities import Metric, Param, RunTag

    now_ms = int(time.time() * 1000)
    client.log_batch(
        run,
        [
            Metric(name, float(value), now_ms, step)
            for name, values in curves.items()
            for step, value in enumerate(values)
            if value is not None and math.isfinite(value)
        ],
        [Param(name, str(value)[:_MAX_PARAM_CHARS]) for name, value in params.items()],
        [RunTag(name, value) for name, value in tags.items()],
    )
    client.set_terminated(run)
