"""What holds of a proposed fusion in one graph, whatever the policy."""

from __future__ import annotations

from functools import lru_cache

from featurize import features_of
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import Sample
from opgraph.fusion.sampler import KEPT_GROUPS, Sampler
from opgraph.graph import Graph
from opgraph.ops.layout import ShapeError
from opgraph.targets import Limits
from rule_export.language.ast import ClassPattern
from rule_export.match.rule_match import Features, classes_of
from rule_export.planner.plan import Nodes, Parts


class Facts:
    """It remembers what it works out, so several policies may share one."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.graph, self.limits = graph, limits
        self._patterns: dict[Parts, ClassPattern | None] = {}
        self._illegal: dict[Nodes, str] = {}
        self._sampler = Sampler(graph)
        self._unmerged: Planner | None = None
        # By equality and not by key, which leaves out the order of siblings that some features depend on.
        self._features_of = lru_cache(KEPT_GROUPS)(features_of)

    def pattern(self, parts: Parts) -> ClassPattern | None:
        if parts not in self._patterns:
            self._patterns[parts] = classes_of(self.graph, parts)
        return self._patterns[parts]

    def sample(self, parts: Parts) -> Sample | None:
        """None if the parts' shapes cannot be resolved together."""
        try:
            return self._sampler.sample(parts)
        except ShapeError:
            return None

    def features(self, parts: Parts) -> Features | None:
        sample = self.sample(parts)
        return self._features_of(sample) if sample else None

    def why_illegal(self, nodes: Nodes) -> str:
        """Why they could not be one kernel even if no other op had merged, or ""."""
        if nodes not in self._illegal:
            self._unmerged = self._unmerged or Planner(self.graph)
            self._illegal[nodes] = why_illegal(self._unmerged, nodes, self.limits)
        return self._illegal[nodes]
