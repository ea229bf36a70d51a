"""The whole discovery, from mined models to judged candidates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from discovery.dataset.split import Split, split_table
from discovery.dataset.table import decisions
from discovery.evaluation.held_out import compare
from discovery.evaluation.missed_decisions import missed_decisions
from discovery.evaluation.report import Report
from discovery.evaluation.timing_store import PlanStore
from discovery.feedback.production_labels import with_production
from discovery.feedback.rejected_rules import RejectedRule, filter_rejected
from discovery.feedback.retime import costliest
from discovery.learning.classifier import MIN_FOR_AUC, Classifier, train, training_report
from discovery.learning.distill import Distiller
from discovery.learning.learn_rules import learn_rules, learn_steps
from discovery.learning.prior import doubts, prior_share, shipped_prior, unseen_by, with_prior
from discovery.learning.sample_weights import pays
from discovery.metrics.candidate_metrics import judge, kind_of
from discovery.metrics.diff_rules import with_changes
from discovery.metrics.label_regret import agreement, fired
from discovery.metrics.results import Candidate, Discovery
from discovery.mining.mine import Mining
from discovery.sampling.active_learning import most_useful
from discovery.sampling.label_budget import label, label_samples, to_measure
from discovery.sampling.label_source import HOW_TO_GET_LABELS, MIN_LABELS, Source, has_enough, stored_source
from discovery.sampling.queue import round_robin
from discovery.sampling.unmeasured import unmeasured_table
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.measure.device import Device
from gpu_profiler.profile import Counts
from hostutil.progress import Progress, silent
from opgraph.targets import TARGETS
from rule_export.language.ast import Rule

_QUEUE_SHARE, _ACTIVE_SHARE = 0.3, 0.59
"""Of the budget. The rest goes to the patterns' baselines, and to the comparison on the held-out regions."""


def discover(
    mining: Mining,
    store: LabelStore,
    device: Device[Any] | None,
    *,
    budget_s: float,
    seed: int = 0,
    shipped_labels: Sequence[Path] = (),
    earlier: Sequence[Rule] = (),
    turned_down: Sequence[RejectedRule] = (),
    plans: PlanStore | None = None,
    progress: Progress = silent,
) -> Discovery:
    """Without a device nothing is measured: the labels are the store's, or else the shipped ones.

    Any other shipped labels are a prior.
    The rules of `earlier` discoveries are kept as they are wherever the labels still support them.
    Those that were `turned_down` are no candidates, unless there is new evidence for them.
    """
    earlier = [rule for rule in earlier if rule.target == mining.target]
    turned_down = [each for each in turned_down if each.rule.target == mining.target]
    plans = plans or PlanStore()
    is_planned = not TARGETS[mining.target].compiler
    if device:
        counts = label(mining, device, store, _QUEUE_SHARE * budget_s, progress, seed)
        source = Source(store, device.info, device, budget_s - counts.elapsed_s, progress)
    else:
        source = stored_source(store, mining.target, shipped_labels)
        counts = Counts(
            reused=source.store.devices()[source.info], failures=len(source.store.failures(source.info))
        )

    progress("reading the shipped labels", 0, 1, "")
    prior = shipped_prior(source, shipped_labels)
    if device:
        revoked = [each.rule for each in turned_down if each.revoked]
        counts += _label_actively(
            mining, source, prior, plans, _ACTIVE_SHARE * budget_s, earlier, revoked, seed
        )

    progress("sweeping", 0, 1, "")
    unmeasured = unmeasured_table(mining, seed)

    progress("learning", 0, 1, "")
    latencies = store.latencies()
    table, fed_notes = with_production(source, latencies, mining)
    split = split_table(table, seed)
    every = with_prior(split.training, None if prior is None else unseen_by(split, prior))
    training, held_out = decisions(every), decisions(split.held_out)
    classifier = train(training, seed, training=training, held_out=held_out)
    distiller = Distiller(classifier, source.info, earlier, unseen_by(split, unmeasured))
    learned = learn_rules(table, every, distiller, source, seed)
    fidelity = _fidelity(learned.rules, classifier, held_out, is_planned)
    # The prior also teaches rules for what these models lack, and nobody could review those.
    learned = replace(learned, rules=tuple(r for r in learned.rules if _is_met(r, table, unmeasured)))
    filtered = filter_rejected(learned.rules, turned_down, table, latencies)
    learned = replace(learned, rules=filtered.allowed)
    trained_on = frozenset().union(*split.training["architectures"])
    comparison = (
        compare(mining, trained_on, learned.rules, classifier, source, plans, seed) if is_planned else None
    )

    progress("judging", 0, 1, "")
    judgement = judge(learned, split, mining)
    candidates, unsupported = with_changes(judgement.candidates, earlier, table)
    any_held_out = any(model.architecture not in trained_on for model in mining.models)
    caveats = _caveats(split, candidates, comparison, any_held_out, is_planned)
    doubted = doubts(decisions(table) if prior is None else pd.concat([decisions(table), prior]))
    verdicts = Counter(table["verdict"])
    return Discovery(
        target=mining.target,
        device=source.info,
        shipped_labels=source.shipped,
        seed=seed,
        budget_s=budget_s,
        mining=mining,
        counts=counts,
        wins=verdicts["win"],
        ties=verdicts["tie"],
        losses=verdicts["loss"],
        training=training_report(classifier, split, training, seed),
        candidates=candidates,
        coverage=judgement.coverage,
        precision=judgement.precision,
        loss_share=judgement.loss_share,
        notes=(*source.notes, *fed_notes, *filtered.notes, *doubted, *caveats),
        unsupported=unsupported,
        comparison=comparison,
        reopened=filtered.reopened,
        support=judgement.support,
        fidelity=fidelity,
        prior_labels=int(training["is_prior"].sum()),
        prior_share=prior_share(training),
    )


def _fidelity(
    rules: Sequence[Rule], classifier: Classifier, held_out: pd.DataFrame, is_planned: bool
) -> float | None:
    """Agreeing with a classifier that tells nothing apart says nothing.

    Unless fusemine plans, the rules are vetoes, and what they do not match is fused.
    """
    if len(held_out) < MIN_LABELS or not classifier.importance:
        return None
    return agreement(held_out, fired(rules, held_out) == is_planned, classifier.would_fuse(held_out))


def _is_met(rule: Rule, *tables: pd.DataFrame) -> bool:
    return kind_of(rule) == "pattern" or any(fired([rule], table).any() for table in tables)


def _label_actively(
    mining: Mining,
    source: Source,
    prior: pd.DataFrame | None,
    plans: PlanStore,
    budget_s: float,
    earlier: Sequence[Rule],
    revoked: Sequence[Rule],
    seed: int,
) -> Counts:
    """Learns a classifier and draft rules, and labels the samples that tell most about them.

    The samples of `revoked` rules come first, since a guard may be found that leaves their losses out.
    """
    assert source.device
    if not has_enough(source.store, source.info):
        with source.spending():
            return replace(
                label(mining, source.device, source.store, budget_s, source.progress, seed), reused=0
            )
    source.progress("drafting rules", 0, 1, "")
    table = source.table()
    known = with_prior(decisions(table), prior)
    classifier = train(known, seed)
    drafts = learn_steps(known, Distiller(classifier, source.info, earlier))
    suspects = costliest(revoked, (*mining.merges, *mining.single_ops)) if revoked else {}
    planned = replace(mining, models=()) if TARGETS[mining.target].compiler else mining
    missed = missed_decisions(planned.models, drafts, plans, source.info)
    tried = {*table.index, *(failure.sample.key for failure in source.store.failures(source.info))}
    useful = most_useful(planned, classifier.risks, drafts, tried, missed, seed)
    samples = to_measure(chain(round_robin(suspects.values()), useful), mining, source.store)
    with source.spending():
        more = label_samples(
            "labelling doubts", samples, source.device, source.store, budget_s, source.progress
        )
    return replace(more, reused=0)


def _caveats(
    split: Split,
    candidates: Sequence[Candidate],
    comparison: Report | None,
    any_held_out: bool,
    is_planned: bool,
) -> list[str]:
    paying = pays(decisions(split.held_out))
    losers = [candidate.rule.name for candidate in candidates if (candidate.speedup or 1) < 1]
    caveats = {
        "With too few unlike architectures, the labels were split by structure. "
        "The figures may flatter the rules on other models.": split.by == "structure",
        f"No rule has enough wins behind it. {HOW_TO_GET_LABELS}": not candidates,
        f"On unseen labels these lost more than they won: {', '.join(losers)}.": losers,
        "A rule that was kept from an earlier discovery may have been learned from labels that are held out "
        "now, which would flatter its figures.": any(c.change == "kept" for c in candidates),
        f"There is no AUC: it takes {MIN_FOR_AUC} held-out labels that pay and as many that do not.": (
            min(paying.sum(), (~paying).sum()) < MIN_FOR_AUC
        ),
        "The rules were not compared with other policies, so there is no region speedup: both take timed "
        "plans. A larger --budget, or `fusemine evaluate`, measures them.": is_planned and not comparison,
        "These figures are of single sites. `fusemine evaluate` times whole models.": not is_planned,
        "There is no region speedup: only regions with a matmul or conv were timed.": (
            comparison and not comparison.plain
        ),
        "Too few plans were timed to compare the rules with other policies. `fusemine evaluate` goes on.": (
            comparison and comparison.plain and not comparison.plain.is_telling
        ),
        "No model was held out, so the region speedup is that of the models that were trained on.": (
            comparison and comparison.plain and not any_held_out
        ),
    }
    return [sentence for sentence, applies in caveats.items() if applies]
