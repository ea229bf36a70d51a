"""The symbols in a model's input shapes, and the size that each is given."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Container, Mapping

import onnx_ir as ir

from hostutil.errors import FusemineError
from opgraph.onnx_io.symbolic_extents import DEFAULT_SIZE
from opgraph.ops.dims import Shape, symbol, symbols_in

DEFAULT_BATCH_SIZE = 1
_CLIP_SAMPLES, _CHUNK_SAMPLES = 16000, 512
"""A second of speech, and what a streaming model takes at a time."""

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


def usual_sizes(graph: ir.Graph, shapes: Mapping[ir.Value, Shape]) -> dict[str, int]:
    """Defaults that follow from what an input is for. A list of lengths has one for each item of a batch."""
    lengths = (shape[0] for value, shape in shapes.items() if len(shape) == 1 and "length" in str(value.name))
    return dict.fromkeys(symbols_in(lengths), DEFAULT_BATCH_SIZE) | _waveform_sizes(graph, shapes)


def _waveform_sizes(graph: ir.Graph, shapes: Mapping[ir.Value, Shape]) -> dict[str, int]:
    """The length of a first input that is sound, of which the usual default would not fill one frame."""
    floats = [
        (value, shape) for value, shape in shapes.items() if value.dtype and value.dtype.is_floating_point()
    ]
    if not floats or floats[0][0] is not graph.inputs[0]:
        return {}
    (_, shape), *others = floats
    if not 0 < len(shape) <= 3 or shape[1:-1] not in ((), (1,)) or not any(map(_frames, graph.all_nodes())):
        return {}
    has_state = any(len(other) > 2 for _, other in others)
    return dict.fromkeys(symbols_in(shape[-1:]), _CHUNK_SAMPLES if has_state else _CLIP_SAMPLES)


def _frames(node: ir.Node) -> bool:
    strides = node.attributes.get("strides")
    if node.op_type.endswith("Conv") and strides is not None and strides.type == ir.AttributeType.INTS:
        return len(strides.as_ints()) == 1 and strides.as_ints()[0] > 1
    return node.op_type == "STFT"


def choose_sizes(
    shapes: Collection[Shape], dims: Mapping[str, int], usual: Mapping[str, int] | None = None
) -> tuple[dict[str, int], dict[str, int]]:
    """The size of each symbol in `shapes`, and those of the sizes that are defaults."""
    leads: defaultdict[str, list[bool]] = defaultdict(list)
    first_of_several = set(symbols_in(shape[0] for shape in shapes if len(shape) > 1))
    for shape in shapes:
        for axis, dim in enumerate(shape):
            for name in symbols_in([dim]):
                leads[name].append(axis == 0 and name in first_of_several)
    sizes = {name: dims[name] for name in leads if name in dims}
    for name, size in sizes.items():
        if size < 1:
            raise FusemineError(f"--dim {name}={size}: a size is at least 1")
    batches = [name for name, leading in leads.items() if all(leading) or "batch" in name.lower()]
    defaults = {**(usual or {}), **dict.fromkeys(batches, DEFAULT_BATCH_SIZE)}
    for shape in shapes if batches else ():
        # A recurrent state is [layers, batch, features], and its batch may have a name of its own.
        if len(shape) == 3 and not symbols_in(shape[::2]) and len(leads.get(name := str(shape[1]), ())) == 1:
            defaults[name] = sizes.get(batches[0], DEFAULT_BATCH_SIZE)
    defaulted = {name: defaults.get(name, DEFAULT_SIZE) for name in leads if name not in sizes}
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
