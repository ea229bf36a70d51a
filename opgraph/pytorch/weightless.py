"""A program as the bytes of a .pt2 file that holds its graph and buffers, and none of its parameters."""

from __future__ import annotations

import copy
import io
import warnings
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
    bare._example_inputs = None
    # The graph is not copied, since that renames nodes.
    notes = {node: node.meta for module in program.graph_module.modules() for node in module.graph.nodes}
    try:
        for node, own in notes.items():
            node.meta = {key: own[key] for key in _KEPT_NOTES if key in own}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That no weight is whole.
            torch.export.save(bare, saved := io.BytesIO())
    finally:
        for node, own in notes.items():
            node.meta = own
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in (name for name in source.namelist() if not name.endswith("serialization_id")):
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue()
