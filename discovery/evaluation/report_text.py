"""A report as tables and sentences, for the terminal and for MLflow."""

from __future__ import annotations

from collections.abc import Mapping

from discovery.evaluation.report import Comparison, Interval, Reach, Report, Scores

Table = tuple[list[str], list[list[str]]]
"""Headings and rows. A heading that starts with ">" is that of a column of numbers."""

PLAIN, DENSE = "without matmul and conv regions", "with matmul and conv regions"

_SHOWN_FAILURES = 5
_WIDEST_SHARE = 0.45


def sections_of(report: Report) -> dict[str, tuple[Comparison | None, Reach]]:
    return {PLAIN: (report.plain, report.plain_reach), DENSE: (report.dense, report.dense_reach)}


def policy_table(comparison: Comparison) -> Table:
    headings = ["policy", ">regret", ">mean of architectures", ">harmful", ">fusions timed", ">win coverage"]
    rows = []
    for name, score in comparison.overall.policies.items():
        difference = comparison.rules_less.get(name)
        rows.append(
            [
                name,
                _with_range(score.regret),
                f"{comparison.architecture_mean[name]:.1%}",
                _with_range(_if_telling(score.harmful)),
                f"{score.timed_fusions} of {score.fusions}",
                _with_range(_if_telling(score.win_coverage), ".2f"),
                f"{comparison.verdict(name)}: {_with_range(difference, '+.1%')}" if difference else "",
            ]
        )
    return [*headings, "the rules against it"], rows


def regret_table(heading: str, parts: Mapping[str, Scores]) -> Table:
    """Each policy's regret in each family or model. The JSON has all their intervals."""
    names = list(next(iter(parts.values())).policies)
    rows = [
        [
            part,
            str(scores.regions),
            f"{scores.best_us / 1000:.3f}",
            *(f"{scores.policies[name].regret.value:.1%}" for name in names[:-1]),
            _with_range(scores.policies[names[-1]].regret),
        ]
        for part, scores in parts.items()
    ]
    return [heading, ">regions", ">best ms", *(f">{name}" for name in names)], rows


def reach_sentences(reach: Reach) -> list[str]:
    """What was measured, and what was not."""
    if not reach.regions:
        return ["There is no such region: no two fusable ops are neighbours."]
    sentences = [
        f"Judged {reach.judged} of {reach.regions} distinct regions, with about "
        f"{reach.estimated_time_share:.0%} of their time."
    ]
    if reach.judged < reach.regions:
        sentences.append(f"The other {reach.regions - reach.judged} were not measured, and count nowhere.")
    if reach.exhausted:
        sentences.append(f"In {reach.exhausted} of them every legal plan was timed.")
    if reach.searched:
        sentences.append(f"In {reach.searched} of them a search for the best plan ran to its end.")
    if unfinished := reach.judged - reach.exhausted - reach.searched:
        sentences.append(f"In {unfinished} the best plan is the best so far, so regret may be too low.")
    if indirect := reach.judged - reach.head_to_head:
        sentences.append(f"In {indirect} not every plan has been timed against the best, so noise is larger.")
    if reach.failures:
        sentences.append(f"Plans that could not be timed: {'; '.join(reach.failures[:_SHOWN_FAILURES])}.")
    return sentences


def _if_telling(share: Interval | None) -> Interval | None:
    return share if share and share.high - share.low <= _WIDEST_SHARE else None


def _with_range(interval: Interval | None, form: str = ".1%") -> str:
    if interval is None:
        return "n/a"
    low, high = (format(end, form).removesuffix("%") for end in (interval.low, interval.high))
    return f"{interval.value:{form}} ({low} to {high})"
