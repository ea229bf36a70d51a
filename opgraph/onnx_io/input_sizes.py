"""The symbols in a model's input shapes, and the size that each is given."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from hostutil.errors import FusemineError
from opgraph.onnx_io.symbolic_extents import DEFAULT_SIZE
from opgraph.ops.dims import Shape, symbol, symbols_in

DEFAULT_BATCH_SIZE = 1

_SUM_OF_PRODUCTS = re.compile(r"\w+( *[+*] *\w+)+", re.ASCII)


def declared_shape(value: ir.Value) -> Shape | None:
    """An extent with no name is called after its place, as in `pixels[0]`."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return tuple(
        dim if isinstance(dim, int) and dim >= 0 else symbol(_name(dim) or f"{value.name}[{axis}]")
        for axis, dim in enumerate(value.shape)
    )


def _name(dim: int | ir.SymbolicDim) -> str:
    name = dim.value if isinstance(dim, ir.SymbolicDim) else None
    return name if isinstance(name, str) and name not in ("?", "None", "-1") else ""


def choose_sizes(shapes: Iterable[Shape], dims: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """The size of each symbol in `shapes`, and those of the sizes that are defaults."""
    leads: defaultdict[str, list[bool]] = defaultdict(list)
    for shape in shapes:
        for axis, dim in enumerate(shape):
            for name in symbols_in([dim]):
                leads[name].append(axis == 0 and len(shape) > 1)
    sizes = {name: dims[name] for name in leads if name in dims}
    for name, size in sizes.items():
        if size < 1:
            raise FusemineError(f"--dim {name}={size}: a size is at least 1")
    defaulted = {
        name: DEFAULT_BATCH_SIZE if all(leading) or "batch" in name.lower() else DEFAULT_SIZE
        for name, leading in leads.items()
        if name not in sizes
    }
    sizes |= defaulted
    for name in list(defaulted):
        if evaluated := _evaluated(name, sizes):
            sizes[name] = evaluated
            del defaulted[name]
    return sizes, defaulted


def with_formulas(sizes: Mapping[str, int], kept: Container[str]) -> dict[str, int]:
    """Each symbol whose name is a formula gets that formula's value, unless it is to be `kept`."""
    return {name: (name not in kept and _evaluated(name, sizes)) or size for name, size in sizes.items()}


def is_formula(name: str) -> bool:
    """Exporters name some extents by a formula in the others, such as `past + sequence`."""
    return bool(_SUM_OF_PRODUCTS.fullmatch(name))


def _evaluated(name: str, sizes: Mapping[str, int]) -> int | None:
    if not is_formula(name):
        return None
    terms = [term.split("*") for term in name.replace(" ", "").split("+")]
    try:
        return sum(math.prod(sizes.get(factor) or int(factor) for factor in term) for term in terms)
    except ValueError:
        return None
