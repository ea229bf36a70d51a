"""Finds the rules and the fused nodes that a file of latencies names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusemine.api.dims import parse_dims
from fusemine.api.plan import TARGET, plan_for
from fusemine.approval.rules_in_use import RulesInUse, Warn, list_rules, rules_in_use
from fusemine.terminal.console import format_sizes
from fusemine.workspace.mined_models import mined_models
from fusemine.workspace.workspace import Workspace
from hostutil.errors import FusemineError
from opgraph.files.read_model import read_model
from opgraph.fusion.sample import Sample, sample_of
from opgraph.graph import Graph
from opgraph.onnx_io.importer import import_decomposed
from rule_export.language.ast import Rule
from rule_export.planner.plan import Plan

_SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class FusedNode:
    model: Path
    at: str
    """The value that `explain` places it by."""
    sample: Sample
    rules: tuple[Rule, ...]
    """Those that formed it."""


class Finder:
    """Its methods raise `FusemineError`, with the cause alone."""

    def __init__(self, workspace: Workspace, folder: Path, warn: Warn) -> None:
        """A model's path starts from `folder`."""
        self._workspace, self._folder = workspace, folder
        listed = list_rules(workspace, warn)
        self._now = rules_in_use(workspace, warn=lambda _: None)
        self._revoked = tuple(item.rule for item in listed if item.status == "revoked")
        self.in_use = {rule.id for rule in (*self._now.rules, *self._now.starter)}
        # Two discoveries may give different rules one name. It then means the one that `explain` shows.
        self._layers = [self._now.rules, self._revoked, self._now.starter, [item.rule for item in listed]]
        self._graph, self._plan = cache(self._read), cache(plan_for)

    def rule(self, given: str, target: str = "") -> Rule:
        """By its id, the start of that, or its name. `target` decides between rules of one name."""
        text = given.casefold()
        every = {rule.id: rule for layer in reversed(self._layers) for rule in layer}
        by_id = [
            rule for rule in every.values() if rule.id.startswith(text) and len(text) >= _SHORTEST_PREFIX
        ]
        by_name = ([rule for rule in layer if rule.name.casefold() == text] for layer in self._layers)
        found = next(filter(None, by_name), by_id)
        found = [rule for rule in found if rule.target == target] or found
        if not found:
            raise FusemineError(f"no rule has the id or name {given!r}; `rules list` and `explain` give them")
        if len(found) > 1:
            ids = " or ".join(f"{rule.id} for {rule.target}" for rule in found)
            raise FusemineError(f"{given!r} may be {ids}; give its id")
        return found[0]

    def node(self, model: str, value: str, dims: str, rule: Rule | None) -> FusedNode:
        path, problem = self._path(model), ""
        for graph, plan in self._plans(path, dims, rule):
            at = graph.producer.get(graph.storage(value)) if value in graph.types else None
            for group in (group for group in plan.groups if at in group.nodes):
                if rule is None or rule.id in {each.id for each in group.rules}:
                    last = next(filter(None, graph.nodes[group.nodes[-1]].outputs))
                    return FusedNode(path, last, sample_of(graph, [(n,) for n in group.nodes]), group.rules)
                problem = (
                    f"{value!r} was fused by {', '.join(r.name for r in group.rules)}, and not by {rule.name}"
                )
        raise FusemineError(problem or f"no fused node of {path} makes {value!r}; `explain` lists them")

    def _plans(self, path: Path, dims: str, rule: Rule | None) -> Iterator[tuple[Graph, Plan]]:
        """As `apply` plans it now, and then as it may have when production's model was made."""
        if rule and rule.target != TARGET:
            raise FusemineError(
                f"{rule.name} is for {rule.target}, where `apply` makes no nodes; leave node empty"
            )
        earlier: Sequence[Rule] = (*self._now.rules, *self._revoked)
        for raw in (False, True):
            graph = self._graph(path, dims, raw)
            for rules in dict.fromkeys([self._now.rules, tuple(earlier)]):
                yield graph, self._plan(graph, RulesInUse(rules, self._now.starter, ""))

    def _read(self, path: Path, dims: str, raw: bool) -> Graph:
        from ort_backend.load.optimize_cache import optimised_structure
        from ort_backend.sessions import nchwc_block

        try:
            sizes = parse_dims(dims.replace(",", " ").replace(";", " ").split())
        except FusemineError:
            raise FusemineError(f"dims is {dims!r}; write it as batch=8 sequence=128") from None
        with self._workspace.cache() as cache_dir:
            source = read_model(path if raw else optimised_structure(path, cache_dir))
        imported = import_decomposed(source, sizes, symbolic=True, nchwc_block=nchwc_block())
        if imported.defaulted:
            raise FusemineError(
                f"{path} has dimensions without a size; give those that it ran at in the column dims, "
                f"as in {format_sizes(imported.defaulted)}"
            )
        return imported.graph

    def _path(self, given: str) -> Path:
        for path in (self._folder / given, Path(given)):
            if path.is_file():
                return path.resolve()
        mined = {model.path for model in mined_models(self._workspace, lambda _: None)}
        named = [path for path in mined if given.casefold() in (path.name.casefold(), path.stem.casefold())]
        if len(named) != 1:
            raise FusemineError(f"there is no model {given!r}; give its path, from the folder of this file")
        return named[0]
