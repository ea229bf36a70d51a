"""Forms patterns for `FuseOpsByPattern`, which must each end in one op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from opgraph.fusion.families import producers_of
from opgraph.graph import Graph, Node
from rule_export.exporters.patterns.choose_matches import Decider, cover
from rule_export.exporters.patterns.form_patterns import Formed, formed_patterns, in_order, written_patterns
from rule_export.exporters.tvm.relax_ops import READ_A_SHAPE, spellings_of, why_not_in_relax
from rule_export.language.ast import OMITTED, Call, MergePattern, OpPattern, Rule
from rule_export.planner.plan import PlannedGroup


def rules_for_tvm(rules: Sequence[Rule]) -> list[Rule]:
    """A veto of siblings has nothing to forbid once no siblings are fused."""
    return [rule for rule in rules if not (isinstance(rule.pattern, MergePattern) and rule.pattern.siblings)]


def form_for_tvm(rules: Sequence[Rule], target: str, graphs: Mapping[str, Graph]) -> Formed:
    everything, decider = Decider(rules, target), Decider(rules_for_tvm(rules), target)
    planned = {name: everything.plan(graph) for name, graph in graphs.items()}
    spelled = {name: _spelled_part(graph) for name, graph in graphs.items()}
    groups = {name: decider.plan(graph) for name, graph in spelled.items()}
    pieces = {
        name: [piece for group in groups[name] for piece in _rooted(graph, group, decider)]
        for name, graph in spelled.items()
    }
    written = [fixed for fixed in written_patterns(decider.rules) if not why_not_in_relax(fixed.pattern)]
    # Each match must lie in one of the engine's groups, so a whole group goes before its parts.
    patterns = sorted(in_order(written, formed_patterns(written, spelled, pieces)), key=lambda f: -f.size)
    matches = {name: cover(graph, groups[name], patterns, decider) for name, graph in spelled.items()}
    limits = [*_rule_limits(everything.rules), *_op_limits(graphs, planned)]
    # None is dropped for a twin with swapped operands: TVM tries the other order only if the first fails.
    return Formed(patterns, written, planned, matches, limits)


def _is_spelled(node: Node) -> bool:
    if node.op == "Gemm" and (node.attrs["alpha"], node.attrs["beta"]) != (1, 1):
        return False
    return bool(spellings_of(Call(node.op, tuple("x" if value else OMITTED for value in node.inputs))))


def _spelled_part(graph: Graph) -> Graph:
    nodes = (
        node if node.kind in ("view", "opaque") or _is_spelled(node) else replace(node, opaque="not in Relax")
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _rooted(graph: Graph, group: PlannedGroup, decider: Decider) -> Iterator[PlannedGroup]:
    """The group, or else what the rules make of the parts that it falls into when each ends in one op."""
    members = set(group.nodes)
    sinks = sorted(members - {producer for at in members for producer in producers_of(graph, at)})
    cone = max((_upstream(graph, members, sink) for sink in sinks), key=len)
    while (end := next(_forced_ends(graph, cone), None)) is not None:
        cone = _upstream(graph, members, end)
    if cone == members and (fused := decider.fused(graph, members)):
        yield fused
        return
    for part in filter(None, (cone, members - cone)):
        for smaller in decider.plan_alone(graph, part):
            yield from _rooted(graph, smaller, decider)


def _upstream(graph: Graph, members: Collection[int], last: int) -> set[int]:
    found = {last}
    for at in sorted(members, reverse=True):
        if at in found:
            found.update(producer for producer in producers_of(graph, at) if producer in members)
    return found


def _forced_ends(graph: Graph, cone: set[int]) -> Iterator[int]:
    """The ops that cannot be inner. Relax gives a Split's results as one value, which is in or out."""
    for at in sorted(cone):
        node = graph.nodes[at]
        if (
            node.op in READ_A_SHAPE
            and (table := graph.producer.get(graph.storage(node.inputs[0]), -1)) in cone
        ):
            yield table
        is_inner = node.op == "Split" and at != max(cone)
        for value in node.outputs if is_inner else ():
            if value in graph.stored_outputs or not cone.issuperset(graph.readers.get(value, ())):
                yield at


def _rule_limits(rules: Sequence[Rule]) -> Iterator[str]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for rule in rules:
        if not rules_for_tvm([rule]) and rule.rewrite != "keep":
            names["Left out, since a Relax pattern ends in one op and cannot join siblings"].append(rule.name)
        elif isinstance(rule.pattern, OpPattern) and (reason := why_not_in_relax(rule.pattern)):
            if rule.rewrite != "keep":
                names[f"Exported only as the patterns that they formed, since {reason}"].append(rule.name)
            elif len(rule.pattern.steps) > 1:
                names[f"Vetoes that hold only if all their ops lie in one match, since {reason}"].append(
                    rule.name
                )
    return (f"{limit}: {', '.join(map(repr, own))}." for limit, own in names.items())


def _op_limits(graphs: Mapping[str, Graph], planned: Mapping[str, Sequence[PlannedGroup]]) -> Iterator[str]:
    nodes = (graphs[name].nodes[at] for name, own in planned.items() for group in own for at in group.nodes)
    if ops := sorted({node.op for node in nodes if not _is_spelled(node)}):
        yield f"No pattern holds {', '.join(ops)}: no spelling in Relax is known."
