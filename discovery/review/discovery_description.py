"""A discovery's own page: what it found, and then how well that decides."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from discovery.evaluation.log_mlflow import comparison_note
from discovery.metrics.results import Discovery
from discovery.review.page.markdown import paragraphs, span
from discovery.review.page.text import (
    DISCOVERY,
    SAVED_METRIC,
    count,
    decimal,
    milliseconds,
    percent,
    percent_of,
    times,
)
from discovery.review.queue import Entry
from discovery.review.ranking import FUSION, kind_word
from discovery.review.run_description import change_lines, prior_sentence
from discovery.review.run_tags import COMPILERS_TAG, MAX_NOTE_CHARS
from discovery.review.saved_view import view_path

_MAX_NOTES, _BEST, _NAME_CHARS = 10, 3, 50


def discovery_note(
    discovery: Discovery, queue: Sequence[Entry], experiment: str, plots: Iterable[str]
) -> str:
    """`experiment` is the queue's, and `plots` are addresses."""
    ids = {candidate.rule.id for candidate in discovery.candidates}
    fusions = [e for e in queue if e.id in ids and e.rule and kind_word(e.rule) == FUSION]
    novel = sum(entry.tags.get(COMPILERS_TAG) == DISCOVERY for entry in fusions)
    source = "came with fusemine, and describe" if discovery.shipped_labels else "describe"
    report = discovery.comparison
    found = (
        f"**Found** in {count(len(discovery.mining.models), 'model')}: "
        f"[{count(len(fusions), 'fusion rule')}]({view_path(experiment)}) and "
        f"[{len(ids) - len(fusions)} for single ops]({view_path(experiment, 'single')})."
    )
    if novel:
        found += (
            f" In **{novel}** are fusions that ONNX Runtime and our imitations of TVM, XLA and Inductor lack."
        )
    return paragraphs(
        f"{found}\n**How well it decides:** {_how_well(discovery)}",
        _best(fusions[:_BEST]),
        " ".join(f"![plot]({address})" for address in plots),
        f"The {discovery.samples:,} labels {source} {span(discovery.device)}: {discovery.wins:,} win, "
        f"{discovery.ties:,} tie, {discovery.losses:,} loss. {prior_sentence(discovery)}",
        comparison_note(report) if report and report.plain and report.plain.is_telling else "",
        *map(span, [*discovery.notes[:_MAX_NOTES], *change_lines(discovery)[:_MAX_NOTES]]),
    )[:MAX_NOTE_CHARS]


def _how_well(discovery: Discovery) -> str:
    """A figure that was not measured is left out."""
    precision = percent_of(discovery.precision, discovery.support)
    fidelity, auc, speedup = discovery.fidelity, discovery.training.auc, discovery.speedup
    said = {
        f"Of {discovery.support:,} held-out labels that they match, **{precision}** win.": precision != "n/a",
        f"They agree with the classifier on **{percent(fidelity)}** of the time at stake.": fidelity,
        f"The classifier's AUC is **{decimal(auc)}**.": auc,
        f"Timed regions, not whole models, run **{times(speedup)}** as fast as op by op.": speedup,
    }
    if (report := discovery.comparison) and report.plain and report.plain.is_telling:
        regrets = {name: score.regret.value for name, score in report.plain.overall.policies.items()}
        best = min(regrets[name] for name in regrets.keys() - {"rules", "classifier"})
        regret = f"Their regret is **{regrets['rules']:.1%}**, and the best fixed policy's {best:.1%}."
        said[regret] = True
    coverage = f"the rules match **{percent(discovery.coverage)}** of the mined merges."
    return " ".join([coverage, *(sentence for sentence, is_known in said.items() if is_known)])


def _best(entries: Sequence[Entry]) -> str:
    lines = (
        f"{at}. {span(entry.rule.name, _NAME_CHARS)} saves about "
        f"**{milliseconds(entry.metrics.get(SAVED_METRIC))}**{_where(entry.tags.get(COMPILERS_TAG, ''))}."
        for at, entry in enumerate(entries, start=1)
        if entry.rule
    )
    return "\n".join(lines)


def _where(compilers: str) -> str:
    if compilers == DISCOVERY:
        return f", and is a {DISCOVERY}"
    return ", and is in " * bool(compilers) + re.sub(r"~(\w+)", r"\1-style", compilers)
