"""One device's labels, as the rules match them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from featurize import features_of
from gpu_profiler.labels.label import DeviceInfo, Failure, Label, Origin
from gpu_profiler.labels.store import LabelStore
from rule_export.language.ast import ClassPattern, OpPattern, Rule
from rule_export.match.rule_match import class_pattern_of, matches, speaks_for


class Labelled:
    def __init__(self, store: LabelStore | None = None, device: DeviceInfo | None = None) -> None:
        """Without a store there are no labels."""
        self.device = device
        self.labels: Sequence[Label] = store.labels(device) if store and device else ()
        self.failures: Sequence[Failure] = store.failures(device) if store and device else ()
        self.origins: Mapping[str, Sequence[Origin]] = store.origins() if store else {}
        self._by_classes: defaultdict[ClassPattern | None, list[Label]] = defaultdict(list)
        for label in self.labels:
            self._by_classes[class_pattern_of(label.sample)].append(label)
        self._features = cache(features_of)
        self.matched = cache(self._matched)

    def frequency(self, labels: Iterable[Label]) -> int:
        """How often their samples occur in the models."""
        origins = (origin for label in labels for origin in self.origins.get(label.sample.key, ()))
        return sum(origin.count for origin in origins if origin.own_shapes)

    def _matched(self, rule: Rule) -> Mapping[str, Label]:
        """By sample key."""
        names_ops = isinstance(rule.pattern, OpPattern)
        return {
            label.sample.key: label
            for classes, labels in self._by_classes.items()
            if names_ops or speaks_for(rule, classes)
            for label in labels
            if matches(rule, label.sample, self._features(label.sample))
        }
