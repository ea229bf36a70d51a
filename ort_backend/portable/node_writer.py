"""Writes runs of ONNX nodes, and names their results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from opgraph.files.protos import all_graphs
from opgraph.files.unique_names import defined_names
from ort_backend.emit.fallbacks import constant_nodes


@dataclass(frozen=True)
class NodeWriter:
    opset: int
    names: Iterator[str]
    nodes: list[NodeProto] = field(default_factory=list)

    @classmethod
    def of(cls, model: ModelProto, stem: str) -> NodeWriter:
        taken = {name for graph in all_graphs(model.graph) for name in defined_names(graph)}
        opset = max(
            (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1
        )
        return cls(opset, (name for at in count() if (name := f"fusemine.{stem}.{at}") not in taken))

    def empty(self) -> NodeWriter:
        """For another graph of the same model."""
        return replace(self, nodes=[])

    def op(self, op_type: str, *inputs: str, output: str = "", **attrs: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [output := output or next(self.names)], **attrs))
        return output

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        self.nodes.extend(constant_nodes(np.array(values, dtype), name := next(self.names), self.opset))
        return name

    def extents(self, value: str, *axes: int) -> str:
        return self.op("Gather", self.op("Shape", value), self.constant(axes))

    def reshaped(self, value: str, *extents: str) -> str:
        return self.op("Reshape", value, self.op("Concat", *extents, axis=0))


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attr.name: helper.get_attribute_value(attr) for attr in node.attribute}
