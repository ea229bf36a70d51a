"""Our two policies, the rules and the classifier, and what they had seen of the models that judge them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from discovery.dataset.split import folds_of
from discovery.dataset.table import decisions, without
from discovery.evaluation.policies.registry import gain_policy
from discovery.evaluation.schedule_timings import EvaluatedPolicy
from discovery.learning.classifier import train
from discovery.mining.mine import Mining
from discovery.sampling.label_source import HOW_TO_GET_LABELS, MIN_LABELS, Source
from discovery.sampling.unmeasured import unmeasured_table
from discovery.starter import learn_starter
from featurize import features_of
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from rule_export.language.ast import ClassPattern, OpPattern, Rule
from rule_export.match.rule_match import class_pattern_of, covers, matches
from rule_export.planner.policy import Policy
from rule_export.planner.rule_policy import RulePolicy


@dataclass(frozen=True)
class LearnedPolicies:
    policies: Mapping[str, EvaluatedPolicy]
    rules: Mapping[str, Sequence[Rule]]
    """Those that each architecture is planned with."""


def leaving_each_out(
    mining: Mining, source: Source, seed: int, progress: Progress = silent
) -> LearnedPolicies:
    """For each architecture, starter rules and a classifier from the labels that it had no part in.

    Of many architectures, several are left out at once.
    """
    table, unmeasured = source.table(), unmeasured_table(mining, seed)
    rules: dict[str, Sequence[Rule]] = {}
    policies: dict[str, dict[str, Policy]] = {"classifier": {}, "rules": {}}
    folds = folds_of({model.architecture for model in mining.models})
    for done, fold in enumerate(folds):
        progress("learning without each architecture", done, len(folds), ", ".join(fold))
        others = without(table, fold)
        if (left := len(decisions(others))) < MIN_LABELS:
            raise FusemineError(
                f"too few labels to leave {', '.join(fold)} out: {left} remain, and it takes {MIN_LABELS}. "
                + HOW_TO_GET_LABELS
            )
        own, classifier = learn_starter(others, source, seed, without(unmeasured, fold))
        rules |= dict.fromkeys(fold, own)
        policies["classifier"] |= dict.fromkeys(fold, gain_policy(classifier.utility, mining.target))
        policies["rules"] |= dict.fromkeys(fold, RulePolicy(own, mining.target))
    return LearnedPolicies(policies, rules)


def as_given(
    mining: Mining, rules: Sequence[Rule], starter: Sequence[Rule], source: Source | None, seed: int
) -> LearnedPolicies:
    """The classifier never sees these models' architectures. It stays out if too few labels are left."""
    architectures = {model.architecture for model in mining.models}
    policies: dict[str, EvaluatedPolicy] = {}
    if source and len(training := decisions(without(source.table(), architectures))) >= MIN_LABELS:
        policies["classifier"] = gain_policy(train(training, seed).utility, mining.target)
    policies["rules"] = RulePolicy(rules, mining.target, starter)
    in_use = {rule.id: rule for rule in (*rules, *starter) if rule.target == mining.target}
    return LearnedPolicies(policies, dict.fromkeys(architectures, tuple(in_use.values())))


def coverage_of(mining: Mining, rules: Mapping[str, Sequence[Rule]]) -> tuple[float | None, dict[str, float]]:
    """The share of the mined merges, by frequency, that some rule matches: in all, and for each model.

    Fusing everything maximises it, so it says nothing of whether the rules pay.
    """

    @cache
    def possible(architecture: str, classes: ClassPattern | None) -> list[Rule]:
        own = rules[architecture]
        return [rule for rule in own if isinstance(rule.pattern, OpPattern) or covers(rule.pattern, classes)]

    mined: Counter[str] = Counter()
    covered: Counter[str] = Counter()
    for merge in mining.merges:
        features, classes = features_of(merge.sample), class_pattern_of(merge.sample)
        matched = {
            architecture: any(matches(r, merge.sample, features) for r in possible(architecture, classes))
            for architecture in {origin.architecture for origin in merge.origins}
        }
        for origin in merge.origins:
            mined[origin.model] += origin.count
            covered[origin.model] += origin.count * matched[origin.architecture]
    overall = covered.total() / mined.total() if mined else None
    return overall, {model: covered[model] / count for model, count in mined.items()}


def seen_shares(mining: Mining, stores: Iterable[LabelStore]) -> dict[str, float]:
    """For each model, the share of its merges that have a label. It goes by content, and not by name."""
    labelled = {
        label.sample.key
        for store in stores
        for device in store.devices(mining.target)
        for label in store.labels(device)
    }
    mined: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    for merge in mining.merges:
        for origin in merge.origins:
            mined[origin.model] += 1
            seen[origin.model] += merge.sample.key in labelled
    return {model.name: seen[model.name] / mined[model.name] for model in mining.models if mined[model.name]}
