"""What `rules check --measure`, and `labels import` of a CSV, print and give."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusemine.terminal import console
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace.workspace import Workspace

if TYPE_CHECKING:
    from discovery.feedback.retime import Retimed
    from discovery.feedback.rule_record import RuleRecord
    from rule_export.language.ast import Rule

_FIGURES = [">labels", ">lost", ">speedup", ">noise"]


def measure_rules(
    workspace: Workspace,
    rules: Sequence[Rule],
    *,
    revoking: bool,
    target: str,
    threads: int,
    gpu: int,
    budget_s: float | None,
) -> dict[str, Any]:
    from fusemine.api.recheck import measure
    from gpu_profiler.backends.registry import pick_target
    from gpu_profiler.labels.label import NOISY
    from opgraph.targets import AUTO, DEFAULT_TARGET

    only_default = target == AUTO and all(rule.target == DEFAULT_TARGET for rule in rules)
    target = DEFAULT_TARGET if only_default else pick_target(target, console.note)
    own = [rule for rule in rules if rule.target == target]
    if len(own) < len(rules):
        console.note(
            f"Not timed, since the target is {target}: {console.count(len(rules) - len(own), 'rule')}."
        )
    if not own:
        return {"device": None, "measured": [], "revoked": []}
    with ProgressLine() as progress:
        found = measure(
            workspace,
            own,
            revoking=revoking,
            target=target,
            threads=threads,
            gpu=gpu,
            budget_s=budget_s,
            progress=progress,
            warn=console.note,
        )
    console.table(
        ["id", "rule", *_FIGURES, "verdict"],
        ([each.rule.id, each.rule.name, *_cells(each.record), _outcome(each)] for each in found.rules),
    )
    if any(each.record and each.record.noise > NOISY for each in found.rules):
        console.note("That much noise can hide a loss. Measure again while the machine has no other work.")
    if not revoking and any(each.loses for each in found.rules):
        console.say("The file was left as it is: only the library's rules are revoked.")
    _say_revoked(workspace, found.revoked, found.version)
    return {
        "device": str(found.device),
        "measured": [_json(each.rule, each.record) | {"loses": each.loses} for each in found.rules],
        "revoked": [rule.id for rule in found.revoked],
    }


def import_csv(workspace: Workspace, file: Path) -> dict[str, Any]:
    from fusemine.api.import_latencies import import_latencies

    found = import_latencies(workspace, file, console.note)
    labels = console.count(len(found.latencies), "label")
    console.say(
        f"Read {console.count(found.rows, 'row')} from {file}: {labels} from production, {found.new:,} new."
    )
    if found.judged:
        console.table(
            ["id", "rule", "device", *_FIGURES, "verdict"],
            ([e.rule.id, e.rule.name, e.device, *_cells(e.record), e.record.verdict] for e in found.judged),
        )
    idle = {e.rule.id for e in found.judged if e.record.verdict == "loss" and e.rule not in found.revoked}
    if idle:
        console.say(f"Not in use, so there is nothing to revoke: {', '.join(sorted(idle))}.")
    _say_revoked(workspace, found.revoked, found.version)
    return {
        "labels": len(found.latencies),
        "measured": [_json(each.rule, each.record) | {"device": str(each.device)} for each in found.judged],
        "revoked": [rule.id for rule in found.revoked],
    }


def _outcome(retimed: Retimed) -> str:
    if retimed.rule.rewrite == "keep" and not retimed.rule.overrules:
        return "not timed: it is a veto"
    if not retimed.samples:
        return "not timed: it matches nothing in the mined models or the labels"
    if not retimed.record:
        return "too few samples were timed; try a larger --budget"
    if retimed.record.verdict != "loss" or retimed.loses:
        return retimed.record.verdict
    if retimed.repeat:
        return f"a loss, but then a {retimed.repeat.verdict}: it stays"
    return "a loss, with no time to confirm it; try a larger --budget"


def _cells(record: RuleRecord | None) -> list[object]:
    if not record:
        return ["-"] * len(_FIGURES)
    return [record.labels, record.losses, f"{record.speedup:.2f}x", f"{record.noise:.1%}"]


def _json(rule: Rule, record: RuleRecord | None) -> dict[str, Any]:
    figures = ("labels", "losses", "fused_us", "unfused_us", "speedup", "noise", "verdict")
    return {"id": rule.id, "name": rule.name} | {name: getattr(record, name, None) for name in figures}


def _say_revoked(workspace: Workspace, rules: Sequence[Rule], version: int | None) -> None:
    if rules:
        names = ", ".join(f"{rule.id} {rule.name}" for rule in rules)
        console.say(f"Revoked as version {version} of the library: {names}.")
        console.say("Other rules, starter rules too, may still fuse the same ops: `explain` shows which.")
        console.say(f"For the evidence: {console.command_line(workspace, 'rules', 'log')}")
