"""Logs a discovery to MLflow: one run for the whole, and one for each new candidate."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from discovery.evaluation.log_mlflow import log_comparison
from discovery.metrics.results import Candidate, Discovery
from discovery.review.attachments import page_and_files
from discovery.review.discovery_description import discovery_note
from discovery.review.mlflow_store import CANDIDATES, DISCOVERIES, Store
from discovery.review.page.build import Built, build_page
from discovery.review.page.overlaps import Rivals
from discovery.review.page.text import SAVED_METRIC, already_in
from discovery.review.page.training_plots import plots_of
from discovery.review.queue import read_queue
from discovery.review.ranking import (
    KIND_TAG,
    SHARED_TAG,
    approved_in,
    kind_word,
    rank_queue,
    saved_ms,
    shared_text,
)
from discovery.review.run_description import address_of, candidate_note
from discovery.review.run_tags import (
    APPROVED,
    COMPILERS_TAG,
    GATES_TAG,
    GATES_WAITING,
    ID_PARAM,
    NOTE_TAG,
    OUTDATED_TAG,
    PENDING,
    page_address,
    retag,
    run_status,
    runs_by_id,
    runs_of,
    shown_tags,
    status_of,
)
from discovery.review.sites import Sites
from discovery.review.team_server import Unreachable
from gpu_profiler.labels.label import DeviceInfo
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from rule_export.language.ast import Rule
from rule_export.language.printer import format_guard, format_pattern

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_MAX_PARAM_CHARS = 6000
_QUEUE_DECIMALS = 4
_ABANDONED_AFTER_S = 3600
_STAGE = "logging to MLflow"


def log_discovery(
    store: Store, discovery: Discovery, progress: Progress = silent, library: Sequence[Rule] = ()
) -> None:
    """A candidate that is queued already gets the new figures, unless it has been decided.

    If a team's server has gone, the workspace's own store takes the discovery before this raises.
    """
    try:
        _log_discovery(store, discovery, progress, library)
    except Unreachable as error:
        _log_discovery(store.own, discovery, progress, library)
        raise FusemineError(
            f"{error}\nThe candidates are in the workspace's own queue, and go to the server once it answers."
        ) from error


def queue_candidate(
    store: Store,
    candidate: Candidate,
    device: DeviceInfo | None,
    tags: Mapping[str, str],
    sites: Sites | None = None,
    library: Sequence[Rule] = (),
) -> None:
    """Queues one rule outside a discovery, unless it is there already."""
    rivals = Rivals([candidate], [*library, *approved_in(read_queue(store))])
    with store.locked("logging"), store.client() as client:
        for run in (queued := runs_by_id(client).get(candidate.rule.id, [])):
            retag(client, run, {name: value for name, value in tags.items() if name not in run.data.tags})
        if not queued:
            built = build_page(candidate, str(device or ""), rivals, sites)
            run = client.create_run(store.experiment(client, CANDIDATES), run_name=candidate.rule.name)
            _log_candidate(store, client, run, candidate, built, 0, "", tags)
    rank_queue(store, read_queue(store), {rule.id for rule in library})


def _log_discovery(store: Store, discovery: Discovery, progress: Progress, library: Sequence[Rule]) -> None:
    entries = read_queue(store)
    library = [*library, *approved_in(entries)]
    turned_down = {entry.id for entry in entries if entry.status not in (PENDING, APPROVED)}
    standing = [candidate for candidate in discovery.candidates if candidate.rule.id not in turned_down]
    sites = Sites(discovery.mining, library, [candidate.rule for candidate in standing], progress)
    rivals, total = Rivals(standing, library), len(discovery.candidates)
    progress(_STAGE, 0, total, "")
    with store.locked("logging"), store.client() as client:
        _delete_abandoned(store, client)
        name = f"{discovery.target} discovery, {time.strftime('%Y-%m-%d %H:%M')}"
        overview = client.create_run(store.experiment(client, DISCOVERIES), run_name=name)
        experiment, queued = store.experiment(client, CANDIDATES), runs_by_id(client)
        files = _log_overview(client, overview.info.run_id, discovery)
        for rank, candidate in enumerate(discovery.candidates, start=1):
            rule = candidate.rule
            if rule.id not in queued:
                queued[rule.id] = [client.create_run(experiment, run_name=rule.name)]
            if status_of(queued[rule.id]) == PENDING:
                built = build_page(candidate, str(discovery.device), rivals, sites)
                for run in queued[rule.id]:
                    _log_candidate(store, client, run, candidate, built, rank, page_address(overview), {})
            progress(_STAGE, rank, total, "")
        _mark_outdated(client, queued, discovery)
    rank_queue(store, read_queue(store), {rule.id for rule in library})
    queue = read_queue(store)
    with store.client() as client:
        plots = [address_of(overview.info.run_id, file) for file in files]
        client.set_tag(overview.info.run_id, NOTE_TAG, discovery_note(discovery, queue, experiment, plots))


def _delete_abandoned(store: Store, client: MlflowClient) -> None:
    """A run gets its params last, so one without any was cut short. On a server it may be under way."""
    before_ms = 1000 * (time.time() - (_ABANDONED_AFTER_S if store.team else 0))
    for name in (CANDIDATES, DISCOVERIES):
        for run in list(runs_of(client, name, "attributes.status = 'RUNNING'")):
            if not run.data.params and run.info.start_time <= before_ms:
                client.delete_run(run.info.run_id)


def _mark_outdated(client: MlflowClient, queued: Mapping[str, Sequence[Run]], discovery: Discovery) -> None:
    """Such a rule goes to the end of the queue. Only a person takes it out of the library."""
    reasons = {rule.id: "no longer supported" for rule in discovery.unsupported}
    reasons |= {old.id: f"replaced by {c.rule.id}" for c in discovery.candidates for old in c.replaces}
    for rule_id, reason in reasons.items():
        for run in queued.get(rule_id, ()):
            retag(client, client.get_run(run.info.run_id), {OUTDATED_TAG: reason})
    for run in (run for candidate in discovery.candidates for run in queued[candidate.rule.id]):
        if OUTDATED_TAG in run.data.tags:
            retag(client, client.get_run(run.info.run_id), {OUTDATED_TAG: None})


def _log_overview(client: MlflowClient, run: str, discovery: Discovery) -> list[str]:
    """Gives the files of the plots that say something."""
    training = discovery.training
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
        "fidelity": discovery.fidelity,
        "loss_share": discovery.loss_share,
        "speedup": discovery.speedup,
    }
    curves = {name: [value] for name, value in metrics.items()}
    report = discovery.comparison
    regrets = log_comparison(client, run, report) if report else []
    files = [*(regrets if report and report.plain and report.plain.is_telling else ()), *plots]
    losses = {"training_loss": training.training_loss, "held_out_loss": training.held_out_loss}
    _finish(client, run, params, {**curves, **losses}, {}, "FINISHED")
    return files


def _log_candidate(
    store: Store,
    client: MlflowClient,
    run: Run,
    candidate: Candidate,
    built: Built,
    rank: int,
    discovery_page: str,
    tags: Mapping[str, str],
) -> None:
    rule = candidate.rule
    page, files = page_and_files(rule, built)
    store.attach(run, files)
    # Params cannot change, so they hold only what the id covers, and keep its first spelling.
    params = {
        ID_PARAM: rule.id,
        "target": rule.target,
        "pattern": format_pattern(rule.pattern),
        "guard": format_guard(rule.guard),
        "rewrite": rule.rewrite,
    }
    metrics = {"rank": rank, **{name: round(value, _QUEUE_DECIMALS) for name, value in built.metrics.items()}}
    # MLflow shows a column only for a tag that some run has.
    own = {GATES_TAG: run.data.tags.get(GATES_TAG, GATES_WAITING), KIND_TAG: kind_word(rule), **tags}
    own["mlflow.runName"] = rule.name
    if page.compilers:
        own[COMPILERS_TAG] = already_in(page.compilers)
    if page.saving and page.saving.is_known:
        metrics[SAVED_METRIC], own[SHARED_TAG] = saved_ms(page.saving.shared_us, ()), shared_text(page.saving)
    note = candidate_note(candidate, page, metrics, files, page_address(run), discovery_page)
    own |= shown_tags({**run.data.tags, **own, NOTE_TAG: note})
    curves = {name: [value] for name, value in metrics.items()}
    _finish(client, run.info.run_id, {} if run.data.params else params, curves, own, run_status(own))


def _finish(
    client: MlflowClient,
    run: str,
    params: Mapping[str, object],
    curves: Mapping[str, Iterable[float | None]],
    tags: Mapping[str, str],
    status: str,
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
    client.set_terminated(run, status)
