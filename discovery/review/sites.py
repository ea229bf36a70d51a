"""Where rules act in the mined models: the decisions that the planner takes with them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

from discovery.evaluation.policies.compilers import Compilers
from discovery.evaluation.regions import graph_of
from discovery.mining.mine import Mining, Model
from featurize import features_of
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from opgraph.fusion.group import Group, cut
from opgraph.fusion.sample import Parts, Sample, sample_of
from opgraph.graph import Graph
from opgraph.ops.layout import ShapeError
from opgraph.targets import TARGETS
from rule_export.language.ast import ClassPattern, OpPattern, Rule
from rule_export.match.rule_match import Features, class_pattern_of, matches, speaks_for
from rule_export.planner.plan import Nodes, nodes_of
from rule_export.planner.plan_graph import plan_by_rules

MOST_MODELS = 100
MOST_CONTEXT_OPS = 32
"""The imitations of other compilers take cubic time."""


@dataclass(eq=False)
class Site:
    """Equal decisions. Unlike mined samples, no two are other ways to the same kernel, so savings add up."""

    sample: Sample
    model: str
    nodes: tuple[str, ...] = ()
    """Their names at its first place, which is in `model`."""
    context: tuple[Group, Parts, bool] | None = None
    """The kernel that it ends up in, its parts there, and whether ONNX Runtime has optimised that model."""
    places: Counter[str] = field(default_factory=Counter)
    """By model."""

    @cached_property
    def features(self) -> Features:
        return features_of(self.sample)


class Sites:
    def __init__(
        self, mining: Mining, library: Sequence[Rule], rules: Sequence[Rule], progress: Progress = silent
    ) -> None:
        """Plans each model once, with the library over all the other rules."""
        self._target, self._compilers = mining.target, cache(Compilers)
        self.models = len(mining.models)
        """How many were planned."""
        if TARGETS[mining.target].compiler:  # It does the planning, and was mined for its own decisions.
            sites = [
                Site(x.sample, x.origins[0].model, places=Counter({o.model: o.count for o in x.origins}))
                for x in mining.merges
            ]
        else:
            self.models = min(self.models, MOST_MODELS)
            spread = [mining.models[at * len(mining.models) // self.models] for at in range(self.models)]
            sites = self._planned(spread, library, rules, progress)
        self._by_classes: defaultdict[ClassPattern | None, list[Site]] = defaultdict(list)
        for site in sites:
            self._by_classes[class_pattern_of(site.sample)].append(site)
        self._own = {
            rule.id: self._matched(rule) for rule in (*library, *rules) if rule.target == self._target
        }
        self._rules_at: defaultdict[Site, list[str]] = defaultdict(list)
        for rule_id, own in self._own.items():
            for site in own:
                self._rules_at[site].append(rule_id)

    def of(self, rule: Rule) -> Sequence[Site]:
        return self._own.get(rule.id, ())

    def rules_at(self, site: Site) -> Sequence[str]:
        """The ids of all that would take the decision."""
        return self._rules_at[site]

    def compilers_at(self, site: Site) -> Mapping[str, bool]:
        """Whether each other compiler would take it too."""
        if not site.context or TARGETS[self._target].compiler:
            return {}
        group, parts, is_optimised = site.context
        return self._compilers(group, self._target, is_optimised).would_fuse(parts)

    def _planned(
        self, models: Sequence[Model], library: Sequence[Rule], rules: Sequence[Rule], progress: Progress
    ) -> list[Site]:
        found: dict[str, Site] = {}
        for done, model in enumerate(models):
            progress("planning the models", done, len(models), model.name)
            try:
                graph = graph_of(model)
            except FusemineError:  # Its file has gone since it was mined.
                self.models -= 1
                continue
            for whole, parts, sample in _decisions(graph, library, rules, self._target):
                if sample.key not in found:
                    nodes = (graph.nodes[at] for at in nodes_of(parts))
                    names = tuple(node.name or node.outputs[0] for node in nodes)
                    context = _context(graph, whole, parts, graph is model.optimised)
                    found[sample.key] = Site(sample, model.name, names, context)
                found[sample.key].places[model.name] += 1
        return list(found.values())

    def _matched(self, rule: Rule) -> list[Site]:
        return [
            site
            for classes, sites in self._by_classes.items()
            if isinstance(rule.pattern, OpPattern) or speaks_for(rule, classes)
            for site in sites
            if matches(rule, site.sample, site.features)
        ]


def _decisions(
    graph: Graph, library: Sequence[Rule], rules: Sequence[Rule], target: str
) -> Iterator[tuple[Nodes, Parts, Sample]]:
    for group in plan_by_rules(graph, library, target, starter=rules, explained=False).groups:
        for parts in group.decisions:
            with suppress(ShapeError):
                yield group.nodes, parts, sample_of(graph, parts)


def _context(
    graph: Graph, whole: Nodes, parts: Parts, is_optimised: bool
) -> tuple[Group, Parts, bool] | None:
    """Of a large kernel only the parts, and of many siblings only two."""
    for nodes, asked in ((whole, parts), (nodes_of(parts), parts), (nodes_of(parts[:2]), parts[:2])):
        if len(parts) > 1 and len(nodes) <= MOST_CONTEXT_OPS:
            with suppress(ShapeError):
                piece = cut(graph, nodes)
                own = tuple(tuple(sorted(map(piece.nodes.index, part))) for part in asked)
                return piece.group.as_sampled(), own, is_optimised
    return None
