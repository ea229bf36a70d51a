"""`evaluate`: the rules against other policies, by measurement."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusemine.api.dims import parse_dims
from fusemine.cli import options
from fusemine.cli.apply import NoStarter, RulesFile, choose_rules
from fusemine.terminal import console
from fusemine.terminal.progress import ProgressLine
from fusemine.workspace.workspace import Workspace
from opgraph.targets import AUTO, TARGETS

if TYPE_CHECKING:
    from discovery.evaluation.report import Comparison, Reach
    from fusemine.api.evaluate import Evaluated

_Budget = Annotated[
    float | None,
    typer.Option("--budget", metavar="SECONDS", min=0, help="Time for timing plans. By default, 8 minutes."),
]
_SHOWN_MISSES = 3
_SHOWN_PLAN_CHARS = 160


def evaluate(
    workspace: Workspace,
    models: options.Models = None,
    budget: _Budget = None,
    rules: RulesFile = None,
    no_starter: NoStarter = False,
    target: options.Target = AUTO,
    seed: options.Seed = 0,
    dim: options.Dims = None,
    threads: options.Threads = 1,
    device: options.Device = 0,
) -> dict[str, Any]:
    """Time the rules' plans against other policies' and the best that a search finds.

    On the zoo, each architecture is judged by rules that were learned without it. On your models, or with
    --rules or --no-starter, the rules in use are judged. A rerun times only what is missing or stale.
    For Inductor it times whole programs under the rules in use, by default some that gave no label.
    """
    dims = parse_dims(dim)
    if target != AUTO and TARGETS[target].compiler:
        from fusemine.api.inductor import evaluate_in_inductor
        from fusemine.cli.inductor import report_evaluation

        chosen, description = choose_rules(workspace, rules, no_starter, False, target)
        assert chosen
        with ProgressLine() as progress:
            evaluated = evaluate_in_inductor(
                workspace,
                models,
                dims,
                chosen,
                target=target,
                budget_s=budget,
                threads=threads,
                gpu=device,
                seed=seed,
                progress=progress,
                warn=console.note,
            )
        return report_evaluation(evaluated) | {"rules_used": description}
    from fusemine.api.evaluate import evaluate as run_evaluation

    with ProgressLine() as progress:
        found = run_evaluation(
            workspace,
            models,
            dims,
            target=target,
            budget_s=budget,
            threads=threads,
            gpu=device,
            rules_file=rules,
            starter=not no_starter,
            seed=seed,
            progress=progress,
            tell=console.note,
        )
    _print(found)
    report = found.report
    return {
        **_as_json(report.plain, report.plain_reach),
        "with_matmuls": _as_json(report.dense, report.dense_reach),
        "coverage": found.coverage,
        "coverage_by_model": found.coverage_by_model,
        "rules": found.rules,
        "rules_used": found.description,
        "held_out": found.held_out,
        "trained_on": found.seen,
        "device": str(report.device),
        "roofline": asdict(report.roofline) if report.roofline else None,
        "measured": report.measured,
        "spent_s": report.spent_s,
    }


def _as_json(comparison: Comparison | None, reach: Reach) -> dict[str, Any]:
    scores = comparison.overall.policies if comparison else {}
    own = scores.get("rules")
    return {
        "regret": {name: score.regret.value for name, score in scores.items()},
        "harmful": own.harmful.value if own and own.harmful else None,
        "win_coverage": own.win_coverage.value if own and own.win_coverage else None,
        "verdicts": {name: comparison.verdict(name) for name in comparison.rules_less} if comparison else {},
        "reach": asdict(reach),
        "comparison": asdict(comparison) if comparison else None,
    }


def _print(found: Evaluated) -> None:
    from discovery.evaluation.report_text import reach_sentences, sections_of
    from discovery.review.page.text import percent

    report, mining = found.report, found.mining
    for note in (*(bad.reason for bad in mining.skipped), *mining.notes):
        console.note(note)
    for note in console.size_notes((), (), mining.defaulted):
        console.note(note)
    console.say(f"Rules: {found.description}.")
    if not found.held_out:
        shares = ", ".join(f"{name} ({percent(share)} of its merges)" for name, share in found.seen.items())
        console.say(
            f"They may have been trained on these models, which flatters them. Labels at hand cover {shares}."
            if shares
            else "No label at hand is of these models' merges, so the rules were not trained on them here."
        )
    console.say(f"Coverage: {percent(found.coverage)} of the mined merges.")
    console.say(
        f"Made {console.count(report.measured, 'timing')} in {report.spent_s:.0f} s on {report.device}."
    )
    for title, (comparison, reach) in sections_of(report).items():
        console.say(f"\n{title.capitalize()}")
        console.say(" ".join(reach_sentences(reach)))
        if comparison:
            _print_comparison(comparison)
    if any(reach.judged < reach.regions for _, reach in sections_of(report).values()):
        console.say("\nThe same command goes on from here, and a larger --budget goes further.")


def _print_comparison(comparison: Comparison) -> None:
    from discovery.evaluation.report_text import policy_table, regret_table

    console.say(f"Intervals are 95%, from drawing {comparison.overall.resampled} and timing noise again.")
    for table in (
        policy_table(comparison),
        regret_table("regret by family", comparison.by_family),
        regret_table("regret by model", comparison.by_model),
    ):
        console.say()
        console.table(*table)
    for miss in comparison.misses[:_SHOWN_MISSES]:
        console.say(
            f"\nThe rules lose {miss.lost_us:,.1f} us in {console.count(miss.count, 'place')} "
            f"of {miss.model}:"
        )
        for name, plan in (("rules", miss.rules_plan), ("best", miss.best_plan)):
            console.say(f"  {name:<6}{plan[:_SHOWN_PLAN_CHARS]}{'...' * (len(plan) > _SHOWN_PLAN_CHARS)}")
