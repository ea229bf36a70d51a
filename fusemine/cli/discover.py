"""`discover`, and `profile`, which is its labelling alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.mine import print_mining
from fusemine.cli.review import print_queue_address
from fusemine.cli.rules import print_table
from fusemine.terminal import console
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace.workspace import Workspace
from opgraph.targets import AUTO

if TYPE_CHECKING:
    from discovery.metrics.results import Discovery
    from fusemine.api.discover import Prepared
    from gpu_profiler.profile import Counts

_SHOWN_CANDIDATES = 10
_SHOWN_FAILURES = 5


def discover(
    workspace: Workspace,
    models: options.Models = None,
    target: options.Target = AUTO,
    budget: options.Budget = None,
    seed: options.Seed = 0,
    dim: options.Dims = None,
    threads: options.Threads = 1,
    device: options.Device = 0,
    scheduler: options.Scheduler = None,
) -> dict[str, Any]:
    """Mine, measure and learn, and queue candidate rules in MLflow.

    With --budget 0 it measures nothing, and learns from the workspace's labels or else the shipped ones.
    """
    from discovery.review.mlflow_store import Store
    from fusemine.api.discover import prepare

    dims = parse_dims(dim)
    Store(workspace.mlflow).check()
    with (
        ProgressLine() as progress,
        prepare(
            workspace, models, dims, target, budget, threads, device, progress, progress.tell, scheduler
        ) as prepared,
    ):
        progress.finish_stage()
        print_mining(prepared.mining)
        found, summary = prepared.discover(seed, progress)
        progress.finish_stage()
        _print_counts(found.counts, prepared)
        _print_noise(found.counts, summary.noisy)
    _print_figures(found)
    _print_candidates(found, workspace)
    return {**vars(summary), "candidates": len(summary.candidates)}


def profile(
    workspace: Workspace,
    models: options.Models = None,
    target: options.Target = AUTO,
    budget: options.Budget = None,
    seed: options.Seed = 0,
    dim: options.Dims = None,
    threads: options.Threads = 1,
    device: options.Device = 0,
    scheduler: options.Scheduler = None,
) -> dict[str, Any]:
    """Mine and measure, and keep the labels. A rerun measures only what is missing or stale."""
    from discovery.sampling.label_budget import label
    from fusemine.api.discover import prepare
    from gpu_profiler.profile import Counts

    dims = parse_dims(dim)
    with (
        ProgressLine() as progress,
        prepare(
            workspace, models, dims, target, budget, threads, device, progress, progress.tell, scheduler
        ) as prepared,
    ):
        progress.finish_stage()
        print_mining(prepared.mining)
        counts = Counts()
        if prepared.device:
            counts = label(
                prepared.mining, prepared.device, prepared.labels, prepared.budget_s, progress, seed
            )
        progress.finish_stage()
        _print_counts(counts, prepared)
        noisy = len(prepared.labels.noisy_keys(prepared.device.info)) if prepared.device else 0
        _print_noise(counts, noisy)
    picked = prepared.mining.target
    same = [*(models or ()), *(f"--dim={given}" for given in dim or ()), "--target", picked]
    learn = console.command_line(workspace, "discover", *same, "--budget", 0)
    console.say(f"Next: {learn}")
    return {
        "target": picked,
        "measured": counts.measured,
        "reused": counts.reused,
        "failures": counts.failures,
        "remeasured": counts.remeasured,
        "noisy": noisy,
    }


def _print_counts(counts: Counts, prepared: Prepared) -> None:
    left_out = {"with no kernel": counts.unsupported, "too large": counts.too_large}
    others = "".join(f", {number:,} {why}" for why, number in left_out.items() if number)
    reached = f"{counts.measured:,} measured, {counts.reused:,} reused, {counts.failures:,} failed"
    console.say(f"Samples: {reached}{others}.")
    if counts.failures and prepared.device:
        for failure in prepared.labels.failures(prepared.device.info)[:_SHOWN_FAILURES]:
            ops = " ".join(node.op for node in failure.sample.group.nodes)
            cause, _, _ = failure.message.partition("\n")
            console.note(f"failed ({failure.kind}): {ops}: {cause}")


def _print_noise(counts: Counts, noisy: int) -> None:
    if counts.remeasured:
        console.say(
            f"Measured again, because the machine was noisy: {console.count(counts.remeasured, 'label')}."
        )
    if noisy:
        console.say(
            f"Marked as noisy: {console.count(noisy, 'label')}. "
            "A run on a calmer machine measures marked labels again."
        )


def _print_figures(found: Discovery) -> None:
    from discovery.evaluation.report_text import policy_table
    from discovery.review.page.text import decimal, percent, percent_of, times
    from discovery.review.run_description import change_lines, prior_sentence

    training, speedup = found.training, times(found.speedup)
    if found.comparison and found.comparison.plain:
        reach = found.comparison.plain_reach
        speedup += f" over op by op, on {reach.judged:,} of {console.count(reach.regions, 'region')}"
    held_out = f"{training.held_out_labels:,} labels, held out by {training.split}"
    precision = percent_of(found.precision, found.support)
    figures = {
        "device": (found.device, True),
        "labels": (f"{found.samples:,}: {found.wins:,} win, {found.ties:,} tie, {found.losses:,} loss", True),
        "AUC": (f"{decimal(training.auc)} on {held_out}", training.auc is not None),
        "fidelity": (f"{percent(found.fidelity)} with the classifier, on {held_out}", found.fidelity),
        "coverage": (f"{percent(found.coverage)} of the mined merges", True),
        "precision": (f"{precision} on {found.support:,} held-out labels", found.precision is not None),
        "region speedup": (speedup, found.speedup),
    }
    lines = {name: text for name, (text, is_known) in figures.items() if is_known}
    console.say()
    for name, text in lines.items():
        console.say(f"{name:<16}{text}")
    if found.comparison and found.comparison.plain and found.comparison.plain.is_telling:
        console.say("\nAgainst other policies, on the regions without a matmul or conv:")
        console.table(*policy_table(found.comparison.plain))
    for note in filter(None, (prior_sentence(found), *found.notes, *change_lines(found))):
        console.say(note)
    console.say()


def _print_candidates(found: Discovery, workspace: Workspace) -> None:
    from discovery.review.run_tags import PENDING
    from fusemine.approval.rules_in_use import list_rules

    ids = {candidate.rule.id for candidate in found.candidates}
    listed = [item for item in list_rules(workspace, console.note) if item.rule.id in ids]
    pending = sum(item.status == PENDING for item in listed)
    best = f" The best {_SHOWN_CANDIDATES}:" if len(listed) > _SHOWN_CANDIDATES else ""
    console.say(f"{console.count(len(listed), 'candidate')}, {pending:,} to review.{best}")
    if listed:
        print_table(listed[:_SHOWN_CANDIDATES])
    print_queue_address(workspace)
