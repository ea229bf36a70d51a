"""A program as the bytes of a .pt2 file that holds its graph and buffers, and none of its parameters."""

from __future__ import annotations

import copy
import io
import zipfile
from typing import Any

import torch

_KEPT_NOTES = ("val", "nn_module_stack", "unbacked_bindings")
"""The others hold tracebacks, with the paths of the machine that traced it."""


def weightless_bytes(program: Any) -> bytes:
    """Each parameter becomes one number with strides of 0. `program` stays as it is."""
    empty = {
        id(weight): torch.nn.Parameter(weight.new_zeros(()).expand(weight.shape), weight.requires_grad)
        for weight in program.parameters()
    }
    bare = copy.copy(program)
    bare._state_dict = {name: empty.get(id(value), value) for name, value in program.state_dict.items()}
    bare._graph_module, bare._example_inputs = copy.deepcopy(program.graph_module), None
    for graph_module in bare.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.meta = {key: node.meta[key] for key in _KEPT_NOTES if key in node.meta}
    torch.export.save(bare, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in (name for name in source.namelist() if not name.endswith("serialization_id")):
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue()
