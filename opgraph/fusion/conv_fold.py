"""The rewrite `fold`: constant per-channel affine ops after a convolution move into its weights and bias."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from opgraph.fusion.group import Group, cut
from opgraph.graph import Graph, Node
from opgraph.ops.table import OPS
from opgraph.ops.tensors import DTYPES, Array, TensorType
from opgraph.type_inference import aligned_shapes

_AFFINE_SLOTS = {
    "Add": (0, 1),
    "Sub": (0, 1),
    "Mul": (0, 1),
    "Div": (0,),
    "Neg": (0,),
    "Identity": (0,),
    "BatchNormalization": (0,),
}
"""The operands in which an op is affine while its others are constant."""


@dataclass(frozen=True)
class Fold:
    group: Group
    conv: Group
    """One convolution that gives the group's output. Its inputs are the image, the weights and the bias."""

    @property
    def image(self) -> str:
        """The group's name for the image, which is its only input that need not be constant."""
        return self.group.nodes[0].inputs[0]

    def weights(self, constants: Mapping[str, Array]) -> tuple[Array, Array]:
        """New weights and bias, from the contents of the group's constants, which are left as they are."""
        first, *rest = self.group.nodes
        known = {name: np.asarray(v, np.float64) for name, v in {**self.group.literals, **constants}.items()}
        w = known[first.inputs[1]]
        bias = known[first.inputs[2]].ravel() if any(first.inputs[2:]) else np.zeros(len(w))
        # An affine function is known by its values at two points.
        points, value = np.stack([bias, bias + 1]), first.outputs[0]
        with np.errstate(all="ignore"):
            for node in rest:
                operands = (points if name == value else known[name].ravel() for name in node.inputs)
                points, value = OPS[node.op].reference(*operands, **node.attrs), node.outputs[0]
            scale = (points[1] - points[0]).reshape(-1, *(1,) * (w.ndim - 1))
            dtype = DTYPES[self.group.types[value].dtype]
            return (w * scale).astype(dtype), points[0].astype(dtype)

    def operands(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs of `conv`, from those of the group. Without the image, only the constants."""
        image, *weights = self.conv.inputs
        new = self.weights({name: arrays[name] for name in self.group.constants})
        given = {image: arrays[self.image]} if self.image in arrays else {}
        return given | dict(zip(weights, new, strict=True))


def fold_of(group: Group) -> Fold | None:
    """None unless the group is a convolution with constant weights, and then only ops that fold into it.

    ONNX Runtime folds before it blocks a convolution, so only the plain layout is covered.
    """
    first, *rest = group.nodes
    if first.op not in ("Conv", "FusedConv") or first.attrs.get("activation") or any(first.inputs[3:]):
        return None
    known = group.constants | group.literals.keys()
    image, *weights = filter(None, first.inputs)
    if len(group.working_nodes) < 2 or image in group.literals or not known.issuperset(weights):
        return None
    [value] = first.outputs
    for node in rest:
        if not _is_affine(group, node, value, known):
            return None
        [value] = node.outputs
    if group.outputs != (value,):
        return None
    result = group.types[value]
    types = {
        "image": group.types[image],
        "w": group.types[weights[0]],
        "bias": TensorType(result.dtype, result.shape[1:2]),
        "y": result,
    }
    attrs = {name: first.attrs[name] for name in OPS["Conv"].attrs}
    node = replace(first, op="Conv", inputs=("image", "w", "bias"), outputs=("y",), attrs=attrs)
    sizes = dict.fromkeys(group.symbols, 1) | dict(group.sizes)
    lone = Graph((node,), ("image",), ("y",), types, {}, sizes, frozenset({"w", "bias"}))
    return Fold(group, cut(lone, [0]).group)


def _is_affine(group: Group, node: Node, value: str, known: frozenset[str]) -> bool:
    unknown = [slot for slot, name in enumerate(node.inputs) if name not in known]
    if (
        len(unknown) != 1
        or unknown[0] not in _AFFINE_SLOTS.get(node.op, ())
        or node.inputs[unknown[0]] != value
    ):
        return False
    shape = group.types[value].shape
    others = (s for slot, s in enumerate(aligned_shapes(node, group.types)) if slot not in unknown)
    return group.types[node.outputs[0]].shape == shape and all(
        dim == 1 or axis == 1 for other in others for axis, dim in enumerate(other, len(shape) - len(other))
    )
