"""Tells what a change does from a GPU's labels, by summing. Nothing is run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from discovery.gates.matched_labels import Labelled
from discovery.gates.plan_diff import Change, Model, Plans
from discovery.gates.timer import Effect
from gpu_profiler.labels.label import Label
from opgraph.fusion.group import Group, cut
from opgraph.fusion.sample import Parts, Sample
from opgraph.graph import Graph
from rule_export.planner.plan_graph import fuse_all


class LabelTimer:
    def __init__(self, labelled: Labelled, plans: Plans) -> None:
        self._device, self._plans = labelled.device, plans
        self._by_sample = {label.sample.key: label for label in labelled.labels}
        self._by_group: defaultdict[Group, list[Label]] = defaultdict(list)
        for label in sorted(labelled.labels, key=lambda label: -len(label.sample.parts)):
            self._by_group[label.sample.group].append(label)
        self._wrong = {f.sample.group: f.message for f in labelled.failures if f.kind == "mismatch"}
        self._over_ops = cache(self._against_op_by_op)

    @property
    def method(self) -> str:
        return f"summed from the labels of {self._device}, which verified them; nothing ran here"

    def effects(self, changes: Collection[Change], confirmed: bool = False) -> Mapping[Change, Effect]:
        return {change: self._effect(change) for change in changes}

    def model_us(self, model: Model) -> float:
        """Of its largest groups that have labels, op by op."""
        graph = self._plans.graph(model, False)
        plan = fuse_all(graph, self._plans.target).groups if graph else ()
        groups = _groups(graph, tuple(group.nodes for group in plan)) if graph else ()
        return sum(effect.before_us for effect in map(self._over_ops, groups) if effect)

    def _effect(self, change: Change) -> Effect:
        group, before, after = change.group, change.before.parts, change.after.parts
        for kernel in _groups(group, after):
            if kernel in self._wrong:
                return Effect(wrong=self._wrong[kernel].partition("\n")[0])
        if len(after) == 1 and (label := self._by_sample.get(Sample(group, before).key)):
            sign = -1 if label.sample.is_single_op and change.before.single_ops else 1
            return Effect(label.unfused_us, sign * _saved_us(label))
        if len(before) == 1 < len(after) and (label := self._by_sample.get(Sample(group, after).key)):
            return Effect(label.fused_us, -_saved_us(label))
        old, new = self._summed(group, before), self._summed(group, after)
        if not (old and new) or len(group.working_nodes) == 1:
            return Effect(unchecked="it has no label")
        return Effect(max(old.before_us, new.before_us) - old.saved_us, new.saved_us - old.saved_us)

    def _against_op_by_op(self, group: Group) -> Effect | None:
        """A label of a merge serves if each of its parts has one in turn."""
        for label in self._by_group.get(group, ()):
            if not label.sample.is_single_op and (parts := self._summed(group, label.sample.parts)):
                return Effect(label.unfused_us + parts.saved_us, _saved_us(label) + parts.saved_us)
        return None

    def _summed(self, group: Group, parts: Parts) -> Effect | None:
        effects = [self._over_ops(kernel) for kernel in _groups(group, parts)]
        known = [effect for effect in effects if effect]
        if len(known) < len(effects):
            return None
        return Effect(sum(each.before_us for each in known), sum(each.saved_us for each in known))


def _groups(graph: Graph, parts: Parts) -> Iterable[Group]:
    """Those of the parts that have several ops."""
    return (cut(graph, part).group.sized() for part in parts if len(part) > 1)


def _saved_us(label: Label) -> float:
    return 0 if label.verdict == "tie" else label.unfused_us - label.fused_us
