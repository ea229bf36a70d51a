"""An ONNX model becomes a `Graph`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from opgraph.files.read_model import read_model
from opgraph.files.toposort import put_in_order
from opgraph.graph import Graph
from opgraph.onnx_io.body_walk import BodyWalk
from opgraph.onnx_io.decompose import Composite, decompose, move_shape_reads
from opgraph.onnx_io.importer_walk import ModelWalk
from opgraph.onnx_io.input_sizes import choose_sizes, declared_shape, usual_sizes
from opgraph.onnx_io.symbolic_extents import Extents
from opgraph.ops.dims import Dim, Shape

_FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed as an input, and is a constant all the same."""

_MAX_WALKS = 8
"""Each can show that more symbols are equal. Real models take two."""


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Its values have the model's names. Nodes that are dead, or read only constants, are left out."""
    origins: tuple[ir.Node, ...]
    """The model's node for each of the graph's."""
    dims: Mapping[str, int]
    """The size of each symbol in the model's inputs."""
    defaulted: Mapping[str, int]
    """Those of `dims` that got a default."""
    metadata: Mapping[str, str]
    is_rewritten: bool = False
    composites: tuple[Composite, ...] = ()
    """Whether `import_decomposed` changed the model, and the nodes that it took out."""


def load(path: str | os.PathLike[str], dims: Mapping[str, int] | None = None) -> Imported:
    """The file's graph, with static shapes. Raises `ModelError`."""
    return import_decomposed(read_model(path), dims)


def import_decomposed(
    model: ir.Model,
    dims: Mapping[str, int] | None = None,
    *,
    symbolic: bool = False,
    nchwc_block: int | None = None,
) -> Imported:
    """As `import_model`, once `model` itself has been rewritten for fusion: see `decompose`."""
    imported = import_model(model, dims, symbolic=symbolic, nchwc_block=nchwc_block)
    has_moved = move_shape_reads(model, imported.graph, imported.origins)
    composites = decompose(model, imported.graph, imported.origins, nchwc_block)
    if not (composites or has_moved):
        return imported
    imported = import_model(model, dims, symbolic=symbolic, nchwc_block=nchwc_block)
    return replace(imported, is_rewritten=True, composites=tuple(composites))


def import_model(
    model: ir.Model,
    dims: Mapping[str, int] | None = None,
    *,
    symbolic: bool = False,
    nchwc_block: int | None = None,
    bodies: bool = True,
    inner_sizes: Mapping[str, int] | None = None,
) -> Imported:
    """Sorts `model` in place, and changes nothing else in it. `model_of` inlines local functions.

    If `symbolic`, `dims` only says which sizes to decide for, and shape arithmetic stays in the
    graph as opaque nodes: so every edge between the model's live, non-constant nodes is the graph's too.
    With `bodies`, the nodes inside If, Loop and Scan join the graph, and names must be as unique as
    `model_of` makes them. `inner_sizes` are those to decide for, of symbols that no input has.
    """
    put_in_order(model)
    fed, shapes = fed_inputs(model)
    sizes, defaulted = choose_sizes(shapes.values(), dims or {}, usual_sizes(model.graph, shapes))
    # A static import is one in which every symbol is known to equal its size.
    implied: dict[str, Dim] = {} if symbolic else dict(sizes)
    for _ in range(_MAX_WALKS):
        walk = (BodyWalk if bodies else ModelWalk)(model, Extents(sizes, implied), symbolic, nchwc_block)
        walk.extents.sizes = {**(inner_sizes or {}), **sizes}
        walk.run(fed, shapes)
        if walk.extents.implied == implied:
            break
        implied = walk.extents.implied
    graph, origins = walk.live_graph(fed)
    return Imported(graph, origins, sizes, defaulted, dict(model.metadata_props))


def fed_inputs(model: ir.Model) -> tuple[list[ir.Value], dict[ir.Value, Shape]]:
    """The inputs that a caller may feed, and the shapes of those that declare one."""
    fed = [
        v for v in model.graph.inputs if v.const_value is None or model.ir_version >= _FIRST_IR_WITH_DEFAULTS
    ]
    return fed, {value: shape for value in fed if (shape := declared_shape(value)) is not None}
