"""onnxscript's rewrite rules for the patterns. Each moves its match, as it is, into a function.

onnxscript's own matcher does not see through views, refuses a match whose inner value is read outside,
knows no priorities and may close a cycle. So the rules of one set share a matcher that does all this.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from onnxscript.rewriter import pattern

from opgraph.onnx_io.importer import Imported, import_model
from rule_export.exporters.patterns.choose_matches import Decider, Match, cover, excerpt
from rule_export.exporters.patterns.read_tables import (
    Fixed,
    PatternFunction,
    for_target,
    read_patterns,
    read_rules,
)

DOMAIN = "fusemine"

_FIRST_IR_WITH_DEFAULTS, _FIRST_IR_WITH_FUNCTIONS = 4, 8
_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_NORM_DEFAULTS = {name: ir.AttrInt64(name, value) for name, value in (("axis", -1), ("stash_type", 1))}
"""ONNX Runtime's own versions of these ops crash it in a function that leaves the attributes out."""


def rewrite_rules(
    library: Sequence[Mapping[str, Any]],
    patterns: Mapping[str, Sequence[PatternFunction]],
    target: str,
    dims: Mapping[str, int] | None,
) -> list[pattern.RewriteRule]:
    functions = for_target(patterns, target)
    choice = _Choice(read_patterns(functions), Decider(read_rules(library), target), dims)
    return [
        _Rule(function, fixed, choice) for function, fixed in zip(functions, choice.patterns, strict=True)
    ]


def rewritten(model: Any, rules: Sequence[pattern.RewriteRule]) -> Any:
    if not isinstance(model, onnx.ModelProto | ir.Model):
        raise TypeError(f"give an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    if not rules:
        return model
    editable = model if isinstance(model, ir.Model) else ir.from_proto(model)
    _inline(editable)
    calls = pattern.RewriteRuleSet(rules).apply_to_model(editable)
    # onnxscript has named every result, and some ops do more when an optional one is asked for.
    for value in rules[0].choice.omitted:
        value.name = ""
    return ir.to_proto(editable) if calls and editable is not model else model


def _inline(model: ir.Model) -> None:
    """A function written for other opsets than its model's would change meaning, so it stays a call."""

    def is_inlined(function: ir.Function) -> bool:
        alike = all(model.opset_imports.get(domain, v) == v for domain, v in function.opset_imports.items())
        return alike and not function.domain.startswith(DOMAIN)

    if any(map(is_inlined, model.functions.values())):
        for graph in _graphs(model):
            graph.sort()
        InlinePass(is_inlined)(model)


def _allow_functions(model: ir.Model) -> None:
    """Before IR 4 every constant is listed as an input. From then on that would let a caller replace it."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        for graph in (model.graph, *model.graph.subgraphs()):
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


@dataclass(frozen=True)
class _Site:
    match: Match
    nodes: list[ir.Node]
    """The match's ops and the views between them, in run order."""

    @property
    def inputs(self) -> list[ir.Value]:
        inside = set(self.nodes)
        read = (value for node in self.nodes for value in node.inputs if value is not None and value.name)
        return [value for value in dict.fromkeys(read) if value.producer() not in inside]

    @property
    def outputs(self) -> list[ir.Value]:
        inside = set(self.nodes)
        made = (value for node in self.nodes for value in node.outputs)
        return [v for v in made if v.is_graph_output() or not inside.issuperset(v.consumers())]


class _Choice:
    """The matches in a model's main graph. They are chosen together, before the first is rewritten."""

    def __init__(self, patterns: Sequence[Fixed], decider: Decider, dims: Mapping[str, int] | None) -> None:
        self.patterns, self._decider, self._dims = patterns, decider, dims
        self._model: ir.Model | None = None
        self._sites: dict[ir.Node, _Site] = {}
        self._functions: dict[Hashable, str] = {}
        self._open_visits = 0
        self.omitted: list[ir.Value] = []
        """The results without a name in the model that was last rewritten."""

    def begin(self) -> None:
        self._open_visits += 1

    def end(self) -> None:
        """A call stands where its match's last op did, which may be after a reader of an inner value."""
        self._open_visits -= 1
        if self._model and not self._open_visits:
            if self._functions:
                self._model.graph.sort()
                _allow_functions(self._model)
            nodes = (node for graph in _graphs(self._model) for node in graph.all_nodes())
            self.omitted = [value for node in nodes for value in node.outputs if value.name == ""]
            self._model, self._sites, self._functions = None, {}, {}

    def site_ending_at(self, model: ir.Model, graph: object, node: ir.Node) -> _Site | None:
        if graph is not model.graph:
            return None
        if model is not self._model:
            self._model, self._sites, self._functions = model, self._choose(model), {}
        return self._sites.get(node)

    def function_for(self, site: _Site) -> str:
        """The name of the model's function with the site's nodes, which is added if it is the first."""
        assert self._model
        model, name = self._model, site.match.fixed.name
        body = _body(site, model.opset_imports)
        wiring = [(n.op_identifier(), *(v and v.name for v in n.inputs), repr(n.attributes)) for n in body]
        key = (name, *wiring, *(value.name for value in body.outputs))
        if key not in self._functions:
            names = (name if number == 1 else f"{name}_{number}" for number in count(1))
            free = next(name for name in names if (DOMAIN, name, "") not in model.functions)
            model.functions[DOMAIN, free, ""] = ir.Function(DOMAIN, free, graph=body, attributes=())
            self._functions[key] = free
        return self._functions[key]

    def _choose(self, model: ir.Model) -> dict[ir.Node, _Site]:
        # Without the functions, or importing would inline them while onnxscript walks the graph.
        bare = ir.Model(model.graph, ir_version=model.ir_version)
        imported = import_model(bare, self._dims, symbolic=True, bodies=False)
        graph = imported.graph
        matches = cover(graph, self._decider.plan(graph), self.patterns, self._decider)
        sites = (_Site(match, _nodes_of(imported, match)) for match in matches)
        return {site.nodes[-1]: site for site in sites}


def _nodes_of(imported: Imported, match: Match) -> list[ir.Node]:
    graph, members = imported.graph, set(match.group.nodes)
    places = excerpt(graph, members)[1]
    sources = (graph.producer.get(graph.storage(graph.nodes[at].outputs[0])) for at in places)
    return [imported.origins[at] for at, source in zip(places, sources, strict=True) if source in members]


def _body(site: _Site, opsets: Mapping[str, int]) -> ir.Graph:
    """It holds no name of the model's, so that equal matches share a function."""
    copies = {value: ir.Value(name=f"x{at}") for at, value in enumerate(site.inputs)}
    inputs, nodes = list(copies.values()), []
    for at, node in enumerate(site.nodes):
        results = [ir.Value(name=v.name and f"t{at}_{slot}") for slot, v in enumerate(node.outputs)]
        operands = [copies.get(value) if value is not None else None for value in node.inputs]
        defaults = _NORM_DEFAULTS if node.op_type in _NORMS else {}
        attributes = list({**defaults, **node.attributes}.values())
        nodes.append(ir.Node(node.domain, node.op_type, operands, attributes, outputs=results, name=f"n{at}"))
        copies.update(zip(node.outputs, results, strict=True))
    used = {"", *(node.domain for node in nodes)}
    imports = {domain: version for domain, version in opsets.items() if domain in (*used, "ai.onnx")}
    return ir.Graph(inputs, [copies[value] for value in site.outputs], nodes=nodes, opset_imports=imports)


class _Matcher(pattern.PatternMatcher):  # type: ignore[misc]
    def __init__(self, fixed: Fixed, choice: _Choice, graph_pattern: Any) -> None:
        super().__init__(graph_pattern)
        self._fixed, self._choice = fixed, choice

    def match(self, model: ir.Model, graph: object, node: ir.Node, **_: Any) -> pattern.MatchResult:
        result, site = pattern.MatchResult(), self._choice.site_ending_at(model, graph, node)
        if site is None or site.match.fixed is not self._fixed:
            return result.fail("No match that the rules would fuse ends here.", node)
        if any(member.graph is not graph for member in site.nodes):
            return result.fail("Another rule has replaced one of its ops.", node)
        for member in site.nodes:
            result.add_node(member)
        result.outputs.extend(site.outputs)
        result.bind("site", site)
        return result


class _Rule(pattern.RewriteRule):  # type: ignore[misc]
    def __init__(self, function: PatternFunction, fixed: Fixed, choice: _Choice) -> None:
        super().__init__(
            function,
            self._call,
            matcher=partial(_Matcher, fixed, choice),
            name=fixed.name,
            graph_pre_visitor=choice.begin,
            graph_post_visitor=choice.end,
        )
        self.choice = choice

    def try_rewrite(self, model: ir.Model, graph: object, node: ir.Node, **options: Any) -> Any:
        """Unlike its parent, it takes more results than the pattern returns: inner values read outside."""
        if not (self.choice.site_ending_at(model, graph, node) or options.get("tracer")):
            return None
        match = self.match(model, graph, node, **options)
        if not match or options.get("tracer"):
            return None
        model.opset_imports.setdefault(DOMAIN, 1)
        return self._replacement_pattern.get_replacement(match)

    def _call(self, op: Any, site: _Site, **_: Any) -> list[ir.Value]:
        name, group = self.choice.function_for(site), site.match.group
        made = op.op(name, *site.inputs, _domain=DOMAIN, _outputs=len(site.outputs))
        results = [made] if isinstance(made, ir.Value) else list(made)
        call = results[0].producer()
        assert call
        call.metadata_props["fusemine.rewrite"] = group.rewrite
        call.metadata_props["fusemine.rules"] = " ".join(rule.id for rule in group.rules)
        return results
