"""Makes the samples of one graph, and cuts a place only if no place like it has been cut."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count

from opgraph.fusion.group import cut, linking_views
from opgraph.fusion.sample import Sample
from opgraph.graph import Graph

KEPT_GROUPS = 2048
"""The latest. It is more than the layers of a model have, and bounds the memory of one without layers."""

_NOBODY: frozenset[int] = frozenset()


class Sampler:
    """Gives what `sample_of` does. The same place in each of a model's layers gets the same object."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._forms: dict[Hashable, int] = {}
        self._form_of: dict[int, int] = {}
        self._groups: OrderedDict[Hashable, tuple[Sample, list[int], dict[Hashable, Sample]]] = OrderedDict()

    def sample(self, parts: Sequence[Sequence[int]]) -> Sample:
        """`parts` are in run order, and hold no views. Raises `ShapeError`."""
        working = {at for part in parts for at in part}
        nodes = sorted(working | linking_views(self._graph, working))
        likeness = self._likeness(nodes, working)
        if (known := self._groups.pop(likeness, None)) is None:
            whole = cut(self._graph, working)
            in_group = dict(zip(whole.nodes, count(), strict=False))
            known = Sample.of(whole.group, ()), [in_group[at] for at in nodes], {}
        self._groups[likeness] = uncut, positions, samples = known
        if len(self._groups) > KEPT_GROUPS:
            self._groups.popitem(last=False)
        position = dict(zip(nodes, positions, strict=True)).__getitem__
        own = tuple([tuple(sorted(map(position, part))) for part in parts if part])
        if own not in samples:
            samples[own] = Sample(uncut.group, own, uncut.free)
        return samples[own]

    def _likeness(self, nodes: list[int], working: set[int]) -> Hashable:
        """All that `cut` reads: each node's form, the wiring, and which results are read only inside."""
        graph, form_of, readers = self._graph, self._form_of, self._graph.readers
        forms, inner = [], []
        values: list[str] = []
        for at in nodes:
            node = graph.nodes[at]
            forms.append(form_of[at] if at in form_of else self._form(at))
            values += node.inputs
            for value in node.outputs:
                values.append(value)
                inner.append(readers.get(value, _NOBODY) <= working)
        first_seen: dict[str, int] = {}
        return tuple(forms), tuple(map(first_seen.setdefault, values, count())), bytes(inner)

    def _form(self, at: int) -> int:
        graph, node = self._graph, self._graph.nodes[at]
        values = tuple(
            (
                graph.types.get(value),
                graph.literals[value].tobytes() if value in graph.literals else None,
                value in graph.constants,
                value in graph.stored_outputs,
            )
            for value in (*node.inputs, *node.outputs)
        )
        # As text, since 0.0 and -0.0 are equal numbers and different attributes.
        form = node.op, repr(node.attrs), len(node.inputs), values, tuple(d for _, d in node.size_operands)
        self._form_of[at] = self._forms.setdefault(form, len(self._forms))
        return self._form_of[at]
