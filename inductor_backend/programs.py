"""A .pt2 file as a graph and its arguments, ready for `torch.compile`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from hostutil.errors import ModelError
from opgraph.ops.tensors import Array
from opgraph.pytorch.export import load_program
from opgraph.pytorch.pt2_files import naming


@dataclass(frozen=True)
class Program:
    module: Any
    """Takes the weights as arguments too, as the graph that Inductor gets does."""
    arguments: list[Any]
    parameters: list[int]
    """Which of the arguments training changes."""
    sizes: Mapping[str, int]
    """Of each free dimension."""
    has_weights: bool


def read_program(
    path: Path,
    dims: Mapping[str, int],
    device: str = "cpu",
    seed: int = 0,
    feeds: Mapping[str, Array] | None = None,
) -> Program:
    """Inputs without `feeds`, and weights that were left out, are drawn. Raises `ModelError`."""
    with naming(path):
        exported = load_program(path)
    random, stored = torch.Generator().manual_seed(seed), {**exported.state_dict, **exported.constants}
    specs = exported.graph_signature.input_specs
    nodes = exported.graph.find_nodes(op="placeholder")
    names = {spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT}
    if unknown := sorted(set(feeds or ()) - names):
        raise ModelError(f"{path}: it has no input {unknown[0]!r}; its inputs are {', '.join(sorted(names))}")
    parameters = [at for at, spec in enumerate(specs) if spec.kind == InputKind.PARAMETER]
    has_weights = not parameters or any(any(stored[specs[at].target].stride()) for at in parameters)
    sizes: dict[str, int] = {}
    arguments = []
    for spec, node in zip(specs, nodes, strict=True):
        if spec.kind == InputKind.PARAMETER and not has_weights:
            value = _drawn_weight(spec.target, stored[spec.target], random)
        elif spec.kind != InputKind.USER_INPUT:
            value = stored[spec.target].detach()
        elif feeds and spec.arg.name in feeds:
            value = torch.tensor(feeds[spec.arg.name])
        else:
            value = _drawn_input(node, dims, sizes, random)
        arguments.append(value.to(device) if isinstance(value, torch.Tensor) else value)
    if device != "cpu":
        from torch.export.passes import move_to_device_pass

        exported = move_to_device_pass(exported, device)
    return Program(exported.graph_module, arguments, parameters, sizes, has_weights)


def _drawn_weight(name: str, like: Any, random: Any) -> Any:
    """At the scales of trained weights, so that activations stay near 1."""
    normal = torch.randn(like.shape, generator=random)
    if like.ndim > 1:
        return (normal / math.sqrt(max(math.prod(like.shape[1:]), 1))).to(like.dtype)
    return (normal / 10 + (not name.endswith("bias"))).to(like.dtype)


def _drawn_input(node: Any, dims: Mapping[str, int], sizes: dict[str, int], random: Any) -> Any:
    """Integers are 1, which suits masks and positions, unless they pick rows of an embedding."""

    def size(extent: Any) -> Any:
        if not isinstance(extent, torch.SymInt):
            return extent
        traced = extent.node.shape_env.backed_var_to_val
        own = {
            symbol: dims.get(symbol.name, traced.get(symbol, 2)) for symbol in extent.node.expr.free_symbols
        }
        sizes.update({symbol.name: int(value) for symbol, value in own.items()})
        return int(extent.node.expr.subs(own))

    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return size(example)
    shape = list(map(size, example.shape))
    if example.is_floating_point() or example.is_complex():
        return torch.randn(shape, generator=random).to(example.dtype)
    if rows := _embedding_rows(node):
        return torch.randint(rows, shape, generator=random).to(example.dtype)
    return torch.ones(shape, dtype=example.dtype)


def _embedding_rows(node: Any) -> int:
    """Of the smallest table that it indexes, itself or through a view. 0 if there is none."""
    embeddings = (user for user in node.users if user.target == torch.ops.aten.embedding.default)
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    rows = [*(user.args[0].meta["val"].shape[0] for user in embeddings), *map(_embedding_rows, views)]
    return min(filter(None, rows), default=0)
