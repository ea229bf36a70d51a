"""Random ops, and the seeds with which two sessions draw the same numbers."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, helper

from opgraph.files.protos import all_nodes

_RANDOM_OPS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


def is_random(node: NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    return may_train or node.op_type in _RANDOM_OPS


def has_random_ops(model: ModelProto) -> bool:
    return any(map(is_random, all_nodes(model)))


def seeded(model: ModelProto) -> ModelProto:
    """Its random ops give the same in the nth run of any session. `model` itself, if it has none."""
    if not has_random_ops(model):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in filter(is_random, all_nodes(copy)):
        if all(attr.name != "seed" for attr in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0))
    return copy
