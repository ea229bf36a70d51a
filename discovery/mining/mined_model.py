"""A mined model. Its graphs are read when they are asked for, so that a thousand models hold none."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from opgraph.graph import Graph

_Source = Graph | Callable[[], Graph]

_RECENT: deque[Graph] = deque(maxlen=48)
"""Keeps the graphs that were last read alive: both of each model, for a set as large as the zoo."""


class Model:
    def __init__(
        self,
        name: str,
        path: Path,
        architecture: str,
        graph: _Source,
        optimised: _Source | None,
        defaulted: Mapping[str, int],
    ) -> None:
        self.name, self.path, self.architecture = name, path, architecture
        self.defaulted = defaulted
        """The size that each symbolic dimension without a `--dim` was given."""
        self._graph, self._optimised = graph, optimised
        self._read: dict[_Source, weakref.ref[Graph]] = {}

    @property
    def graph(self) -> Graph:
        return self._graph_from(self._graph)

    @property
    def optimised(self) -> Graph | None:
        """As ONNX Runtime leaves it, if that was asked for and worked."""
        return None if self._optimised is None else self._graph_from(self._optimised)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def _graph_from(self, source: _Source) -> Graph:
        """The same object for as long as anybody holds it."""
        if isinstance(source, Graph):
            return source
        graph = self._read[source]() if source in self._read else None
        if graph is None:
            _RECENT.append(graph := source())
            self._read[source] = weakref.ref(graph)
        return graph
