"""What a rule can be about: a class of merge, one op to take over, or a fixed pattern of ops."""

from __future__ import annotations

import re
from dataclasses import dataclass

from featurize import features_of
from opgraph.group import Group
from opgraph.inference import operand_names
from opgraph.ops import OPS
from opgraph.sample import Sample
from rule_export.matching import merge_pattern_of, pattern_of
from rule_export.rules import ANYTHING, Call, Condition, OpPattern, Pattern

_OPS_IN_A_NAME = 4


@dataclass(frozen=True)
class Topic:
    kind: str
    """`merge`, `takeover` or `pattern`."""
    name: str
    pattern: Pattern
    given: tuple[Condition, ...] = ()
    """What every guard on this topic starts with."""


def topic_of(sample: Sample) -> Topic:
    if sample.is_takeover:
        # The runtime has a kernel for each type, so a label of one says nothing of another.
        dtype = str(features_of(sample)["dtype"])
        name = f"take_over_{_snake_case(sample.group.nodes[0].op)}" + f"_{dtype}" * (dtype != "f32")
        return Topic("takeover", name, _single_op(sample.group), (Condition("dtype", "==", dtype),))
    if merge := merge_pattern_of(sample.group, sample.parts):
        return Topic("merge", f"{merge.first}_{'beside' if merge.siblings else 'into'}_{merge.second}", merge)
    ops = list(dict.fromkeys(_snake_case(sample.group.nodes[at].op) for at in sample.group.working_nodes))
    name = "_".join([*ops[:_OPS_IN_A_NAME], f"{len(sample.group.working_nodes)}_ops"])
    return Topic("pattern", name, pattern_of(sample.group))


def _single_op(group: Group) -> OpPattern:
    """Any operands, but the attributes and exponents that choose between different code."""
    [node] = group.nodes
    op = OPS[node.op]
    operands: list[str | float] = []
    for at, name in enumerate(operand_names(node)):
        if name == "exponent" and node.inputs[at] in group.literals:
            operands.append(float(group.literals[node.inputs[at]].item()))
        else:
            operands.append(ANYTHING if name in op.omitted else f"x{at}")
    attrs = tuple(sorted((key, value) for key, value in node.attrs.items() if isinstance(value, str)))
    return OpPattern((Call(node.op, tuple(operands), attrs),))


def _snake_case(op: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", op).lower()
