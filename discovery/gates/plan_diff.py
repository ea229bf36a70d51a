"""Where two sets of rules plan a model differently."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import networkx as nx

from gpu_profiler.backends.registry import backend_of
from hostutil.errors import FusemineError
from hostutil.progress import Progress, silent
from opgraph.fusion.group import Group, cut
from opgraph.fusion.sample import Parts, Sample
from opgraph.graph import Graph
from opgraph.onnx_io.importer import load
from opgraph.ops.layout import ShapeError
from rule_export.language.ast import Rule
from rule_export.planner.plan import Plan
from rule_export.planner.plan_graph import plan_by_rules


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    path: Path
    dims: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    """One way in which rules get used."""

    optimised: bool
    over_starter: bool

    def __str__(self) -> str:
        return " as written" * (not self.optimised) + " over the starter rules" * self.over_starter


@dataclass(frozen=True)
class Side:
    parts: Parts
    """In run order."""
    single_ops: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Change:
    """Some ops, and how they run without the rules in question and with them."""

    group: Group
    before: Side
    after: Side
    free: Group | None = None
    """As `Sample.free`."""

    @staticmethod
    def of(sample: Sample) -> Change:
        whole = sample.group.working_nodes
        taken = frozenset(whole if sample.is_single_op else ())
        return Change(sample.group, Side(sample.parts), Side((tuple(whole),), taken), sample.free)


@dataclass(frozen=True)
class Place:
    change: Change
    model: Model | None
    """None for a labelled sample."""
    rules: frozenset[str]
    """The ids of the rules that decide here afterwards."""
    earlier: frozenset[str] = frozenset()
    """Likewise beforehand."""


class Plans:
    """Plans the models as `apply` would, and remembers each plan."""

    def __init__(
        self,
        models: Sequence[Model],
        target: str,
        starter: Sequence[Rule],
        cache_dir: Path,
        progress: Progress = silent,
    ) -> None:
        self.models, self.target, self._cache_dir, self._progress = models, target, cache_dir, progress
        self._starter = [rule for rule in starter if rule.target == target]
        self.unread: dict[Model, str] = {}
        """Why a model could not be planned in any form."""
        self._met: set[tuple[Model, Setting]] = set()
        self.graph = cache(self._graph)
        self._plan = cache(self._planned)
        self.backend = backend_of(target)
        self._buildable = cache(self.backend.can_build) if self.backend.runs_on_host else None

    @property
    def settings(self) -> list[Setting]:
        """The usual one first."""
        forms = (True, False) if self.backend.follows_runtime else (False,)
        alone = [Setting(optimised, over_starter=False) for optimised in forms]
        return [*alone, Setting(forms[0], over_starter=True)] if self._starter else alone

    def places(self, before: Collection[Rule], after: Collection[Rule], setting: Setting) -> Iterator[Place]:
        for done, model in enumerate(self.models):
            if (model, setting) not in self._met:
                self._met.add((model, setting))
                self._progress(f"gates, planning{setting}", done, len(self.models), model.name)
            if graph := self.graph(model, setting.optimised):
                old, new = (self._plan(graph, frozenset(r), setting.over_starter) for r in (before, after))
                yield from _differences(model, graph, old, new)

    def over_starter(
        self, places: Iterable[Place], before: Collection[Rule], after: Collection[Rule]
    ) -> Iterator[Place]:
        """What still differs within those places when the starter rules lie beneath both sets."""
        found: dict[tuple[Group, Group], list[Place]] = {}
        for place in places if self._starter else ():
            group = place.change.free or place.change.group
            if (key := (place.change.group, group)) not in found:
                old, new = (self._planned(group, frozenset(rules), True) for rules in (before, after))
                found[key] = list(_differences(None, group, old, new))
            yield from (replace(inner, model=place.model) for inner in found[key])

    def firing(self, rules: Collection[Rule], setting: Setting) -> set[str]:
        """The ids of those that form a group in some model."""
        graphs = filter(None, (self.graph(model, setting.optimised) for model in self.models))
        plans = (self._plan(graph, frozenset(rules), setting.over_starter) for graph in graphs)
        return {rule.id for plan in plans for group in plan.groups for rule in group.rules}

    def _graph(self, model: Model, optimised: bool) -> Graph | None:
        """One that ONNX Runtime refuses is taken as it is written."""
        try:
            if not optimised:
                return load(model.path, model.dims).graph
            from ort_backend.load.optimize_cache import optimised_graph

            return optimised_graph(model.path, model.dims, self._cache_dir)
        except FusemineError as error:
            if optimised:
                return self.graph(model, False)
            self.unread[model] = str(error)
            return None

    def _planned(self, graph: Graph, rules: frozenset[Rule], over_starter: bool) -> Plan:
        starter = self._starter if over_starter else []
        if not (rules or starter):
            return Plan((), tuple((at,) for at in graph.working_nodes), ())
        ordered = sorted(rules, key=lambda rule: (rule.name, rule.id))
        # Only the refusals tell where a veto decided.
        has_veto = any(rule.rewrite == "keep" for rule in rules)
        return plan_by_rules(
            graph, ordered, self.target, starter=starter, buildable=self._buildable, explained=has_veto
        )


def _differences(model: Model | None, graph: Graph, before: Plan, after: Plan) -> Iterator[Place]:
    """Groups that only one plan has are one place if they share an op, so both sides run the same ops."""
    old, new = ({group.nodes for group in plan.groups} for plan in (before, after))
    linked = nx.Graph()
    for nodes in old ^ new:
        nx.add_path(linked, nodes)
    for members in sorted(nx.connected_components(linked), key=min):
        with suppress(ShapeError):
            piece = cut(graph, members)
            if piece.group.outputs:
                position = {at: own for own, at in enumerate(piece.nodes) if at in members}
                whole = Sample.of(piece.group, ())
                change = Change(whole.group, _side(before, position), _side(after, position), whole.free)
                yield Place(change, model, _deciding(after, members), _deciding(before, members))


def _side(plan: Plan, position: Mapping[int, int]) -> Side:
    parts = (tuple(sorted(position[at] for at in nodes)) for nodes in plan.order if nodes[0] in position)
    alone = (g.nodes[0] for g in plan.groups if len(g.nodes) == 1 and g.nodes[0] in position)
    return Side(tuple(parts), frozenset(position[at] for at in alone))


def _deciding(plan: Plan, members: set[int]) -> frozenset[str]:
    forming = (rule for group in plan.groups if group.nodes[0] in members for rule in group.rules)
    vetoes = (
        refusal.rule
        for refusal in plan.refusals
        if refusal.kind == "veto" and any(part[0] in members for part in refusal.parts)
    )
    return frozenset(rule.id for rule in (*forming, *vetoes) if rule)
