"""Finds sets of independent groups that could share a launch, and merges those that the rules want.

Siblings lie equally deep in the graph, so none depends on another or makes another wait. They are
sorted into buckets and never paired, which keeps the time near linear.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from featurize.group_class import PLAIN, class_of
from opgraph.graph import Graph
from opgraph.ops.dims import Shape, product, size_of
from opgraph.ops.kinds import CONTRACTIONS
from rule_export.language.ast import MergePattern
from rule_export.match.rule_match import tensors_read
from rule_export.planner.merge_loop import Draft
from rule_export.planner.plan import Nodes, Parts, nodes_of

MAX_SIBLINGS = 64
_MAX_GAP = 256
"""In groups of the run order. It bounds the search for cycles, and how long a result is held early."""
_MAX_SHAPES_TRIED = 8
_HORIZONTAL = (*PLAIN, "gather")

_Level = tuple[str, int]
"""A body, and a depth."""


@dataclass(frozen=True)
class _Candidate:
    nodes: Nodes
    level: _Level
    """Candidates of one level are independent."""
    lead: int
    """The most matmuls and convs on a path from it to an output: how early its results are needed."""
    position: int


def batch_matmuls(draft: Draft) -> None:
    """Matmuls that share an operand, and then those of equal shapes, each with its epilogue."""
    graph = draft.facts.graph
    depths, leads = _contractions_around(graph)
    matmul: dict[_Candidate, int] = {}
    for position, group in enumerate(draft.planner.groups()):
        own = [at for at in group if graph.nodes[at].kind == "matmul"]
        if len(own) == 1:
            level = graph.nodes[own[0]].body, depths[own[0]]
            matmul[_Candidate(group, level, leads[own[0]], position)] = own[0]
    operands = {candidate: graph.nodes[at].inputs[:2] for candidate, at in matmul.items()}
    sets = _Sets(draft, matmul, lists_uncovered=True)
    for slot in (0, 1):
        sets.merge(_buckets({c: [graph.storage(values[slot])] for c, values in operands.items()}).values())
    sets.merge(
        _buckets({c: [tuple(graph.types[v] for v in values)] for c, values in operands.items()}).values()
    )


def merge_horizontally(draft: Draft) -> None:
    """Groups that share an input, the largest first; then those of equal, then of broadcastable shape."""
    graph, planner = draft.facts.graph, draft.planner
    merges = (MergePattern(a, b, siblings=True) for a in _HORIZONTAL for b in _HORIZONTAL)
    if not any(map(draft.policy.considers, merges)):
        return
    _, leads = _contractions_around(graph)
    depths: dict[int, int] = {}
    candidates = []
    for position, group in enumerate(planner.groups()):
        depths[group[0]] = 1 + max((depths[other[0]] for other in planner.producers(group[0])), default=0)
        if not graph.nodes[group[0]].opaque and class_of(graph, group) in _HORIZONTAL:
            level = graph.nodes[group[0]].body, depths[group[0]]
            candidates.append(_Candidate(group, level, max(leads[at] for at in group), position))

    def elements(shape: Shape) -> int:
        return size_of(product(shape), graph.sizes)

    sets = _Sets(draft, candidates, lists_uncovered=False)
    shared = _buckets({c: sorted(tensors_read(graph, c.nodes)) for c in candidates})
    sets.merge(
        shared[key] for key in sorted(shared, key=lambda key: -elements(graph.types[str(key[1])].shape))
    )
    shapes = {c: max(_loop_shapes(graph, c.nodes), key=elements) for c in candidates}
    sets.merge(_buckets({c: [shape] for c, shape in shapes.items()}).values())
    sets.merge(_broadcastable({c: shapes[c] for c in sets.free(candidates)}, elements))


def subsets(graph: Graph, parts: Parts) -> tuple[Parts, Parts]:
    """What is proposed when a set is refused: its rarest class apart from the rest, or else its halves."""
    classes = [class_of(graph, part) for part in parts]
    if len(set(classes)) == 1:
        middle = (len(parts) + 1) // 2
        return parts[:middle], parts[middle:]
    rarest = min(classes, key=classes.count)
    pairs = list(zip(parts, classes, strict=True))
    return tuple(p for p, own in pairs if own != rarest), tuple(p for p, own in pairs if own == rarest)


class _Sets:
    """Proposes sets of candidates. Each candidate joins one set at most."""

    def __init__(self, draft: Draft, candidates: Iterable[_Candidate], lists_uncovered: bool) -> None:
        self._draft = draft
        self._free = {candidate.nodes for candidate in candidates}
        self._lists_uncovered = lists_uncovered
        self._refused: set[frozenset[Nodes]] = set()
        self._explained: set[Nodes] = set()

    def free(self, candidates: Iterable[_Candidate]) -> list[_Candidate]:
        return [candidate for candidate in candidates if candidate.nodes in self._free]

    def merge(self, buckets: Iterable[Sequence[_Candidate]]) -> None:
        for bucket in buckets:
            for run in _runs(self.free(bucket)):
                self._propose(tuple(candidate.nodes for candidate in run))

    def _propose(self, groups: Parts) -> None:
        if len(groups) < 2 or frozenset(groups) in self._refused:
            return
        parts = tuple(self._draft.planner.groups(nodes_of(groups)))
        merge = self._draft.facts.pattern(parts)
        if isinstance(merge, MergePattern) and merge.siblings:
            refusal = self._draft.propose(parts)
            if refusal is None:
                self._free.difference_update(parts)
                return
            if (refusal.rule or self._lists_uncovered) and self._explained.isdisjoint(parts):
                self._explained.update(parts)
                self._draft.refusals.append(refusal)
        self._refused.add(frozenset(parts))
        for subset in subsets(self._draft.facts.graph, parts):
            self._propose(subset)


def _buckets(
    keys: Mapping[_Candidate, Iterable[Hashable]],
) -> dict[tuple[_Level, Hashable], list[_Candidate]]:
    buckets: defaultdict[tuple[_Level, Hashable], list[_Candidate]] = defaultdict(list)
    for candidate, own in keys.items():
        for key in own:
            buckets[candidate.level, key].append(candidate)
    return {key: bucket for key, bucket in buckets.items() if len(bucket) > 1}


def _broadcastable(
    shapes: Mapping[_Candidate, Shape], elements: Callable[[Shape], int]
) -> Iterable[list[_Candidate]]:
    """Each candidate goes with the nearest larger shape that its own broadcasts to."""
    heads: defaultdict[_Level, list[Shape]] = defaultdict(list)
    keys = {}
    for candidate in sorted(shapes, key=lambda candidate: -elements(shapes[candidate])):
        own, larger = shapes[candidate], heads[candidate.level]
        head = next(
            (shape for shape in larger[: -_MAX_SHAPES_TRIED - 1 : -1] if _broadcasts(own, shape)), None
        )
        if head is None:
            larger.append(head := own)
        keys[candidate] = [head]
    return _buckets(keys).values()


def _broadcasts(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(
        a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False)
    )


def _runs(bucket: Iterable[_Candidate]) -> Iterator[list[_Candidate]]:
    """Cuts a bucket into sets that lie near each other, and whose results are needed at about one time."""
    run: list[_Candidate] = []
    for candidate in sorted(bucket, key=lambda candidate: (-candidate.lead, candidate.position)):
        if run and (
            len(run) == MAX_SIBLINGS
            or run[0].lead - candidate.lead > 1
            or abs(candidate.position - run[-1].position) > _MAX_GAP
        ):
            yield run
            run = []
        run.append(candidate)
    yield run


def _loop_shapes(graph: Graph, nodes: Nodes) -> Iterator[Shape]:
    for node in (graph.nodes[at] for at in nodes):
        yield graph.types[node.inputs[0] if node.kind == "reduce" else node.outputs[0]].shape


def _contractions_around(graph: Graph) -> tuple[dict[int, int], dict[int, int]]:
    """For each node, the most matmuls and convs on a path to it, and on a path from it."""
    edges = sorted(
        (graph.producer[value], at)
        for value, readers in graph.readers.items()
        if value in graph.producer
        for at in readers
    )
    before, after = dict.fromkeys(graph.working_nodes, 0), dict.fromkeys(graph.working_nodes, 0)
    for producer, reader in edges:
        before[reader] = max(before[reader], before[producer] + (graph.nodes[producer].kind in CONTRACTIONS))
    for producer, reader in reversed(edges):
        after[producer] = max(after[producer], after[reader] + (graph.nodes[reader].kind in CONTRACTIONS))
    return before, after
