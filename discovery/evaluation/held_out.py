"""The comparison that ends a discovery."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from discovery.evaluation.evaluator import Evaluator
from discovery.evaluation.policies.registry import gain_policy
from discovery.evaluation.report import Report
from discovery.evaluation.timing_store import PlanStore
from discovery.learning.classifier import Classifier
from discovery.mining.mine import Mining
from discovery.sampling.label_source import Source
from rule_export.language.ast import Rule
from rule_export.planner.rule_policy import RulePolicy


def compare(
    mining: Mining,
    trained_on: Collection[str],
    rules: Sequence[Rule],
    classifier: Classifier,
    source: Source,
    plans: PlanStore,
    seed: int = 0,
) -> Report | None:
    """On the held-out models, or on all if none is, with what is left of the source's budget.

    Without a device only stored timings count. None if no region could be judged.
    """
    models = [model for model in mining.models if model.architecture not in trained_on] or mining.models
    evaluator = Evaluator(models, plans, source.info, source.device, source.progress)
    evaluated = {
        "classifier": gain_policy(classifier.utility, mining.target),
        "rules": RulePolicy(rules, mining.target),
    }
    report = evaluator.judge(evaluated, source.left_s, seed)
    source.left_s -= report.spent_s
    return report if report.plain or report.dense else None
