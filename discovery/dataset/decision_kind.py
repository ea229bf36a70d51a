"""What a rule can be about: a class of merge, one op to take over, or a fixed pattern of ops."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache

from featurize import features_of
from featurize.group_class import PLAIN, class_of
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from opgraph.ops.kinds import VENDORED
from opgraph.ops.table import OPS
from opgraph.type_inference import operand_names
from rule_export.language.ast import ANYTHING, Call, Condition, MergePattern, OpPattern, Pattern, Rule
from rule_export.match.rule_match import Features, class_pattern_of, covers, pattern_of, rewrite_of

DECISION_KIND_FEATURES = ("dtype", "vendor_parts", "depthwise", "blocked", "window_overlap")
"""All that `decision_kind_of` reads."""

_SLIDING = Condition("window_overlap", ">=", 4)
"""As a 3x3 conv of stride 1 is. Reusing its input, a kernel can save multiplications."""

_NOT_DEPTHWISE, _DEPTHWISE = Condition("depthwise", "==", 0), Condition("depthwise", "==", 1)
_PLANAR, _BLOCKED = Condition("blocked", "==", 0), Condition("blocked", "==", 1)
_CONVS = {
    "planar_depthwise": (_DEPTHWISE, _PLANAR),
    "blocked_depthwise": (_DEPTHWISE, _BLOCKED),
    "planar_dense_conv": (_NOT_DEPTHWISE, _PLANAR),
    "sliding_blocked_dense_conv": (_NOT_DEPTHWISE, _BLOCKED, _SLIDING),
    "stepping_blocked_dense_conv": (_NOT_DEPTHWISE, _BLOCKED, replace(_SLIDING, comparison="<")),
}
"""Each has kernels of its own, ours and the vendor's."""
_OPS_IN_A_NAME = 4
_DENSE = frozenset({"matmul", "conv", "attention"})
_AGAINST_VENDOR, _BOTH_OURS = Condition("vendor_parts", ">=", 1), Condition("vendor_parts", "==", 0)


@dataclass(frozen=True)
class DecisionKind:
    rule_kind: str
    """`merge`, `takeover` or `pattern`."""
    name: str
    pattern: Pattern
    given: tuple[Condition, ...] = ()
    """What every guard on this decision kind starts with."""
    rewrite: str = "fuse"
    classes: frozenset[str] = frozenset()
    """Those of its parts that are not plain, and `siblings` if the parts are independent."""

    def __hash__(self) -> int:
        """Each row of a table has a decision kind, and hashing every field would be most of sorting them."""
        return hash(self.name)

    @property
    def is_dense(self) -> bool:
        """Whether it holds a matmul or conv, which a model spends most of its time in."""
        return not _DENSE.isdisjoint(self.classes)

    def falls_under(self, rule: Rule) -> bool:
        """Whether the rule's pattern and rewrite speak for the samples of this decision kind."""
        if not isinstance(self.pattern, OpPattern):
            return (self.rewrite == rule.rewrite or rule.overrules) and covers(rule.pattern, self.pattern)
        wider = [class_pattern(self.op_class)] if self.rule_kind == "takeover" else []
        return any(rule.pattern.key == pattern.key for pattern in (self.pattern, *wider))

    @property
    def op_class(self) -> str:
        """Of the op that a single-op replacement is about."""
        assert isinstance(self.pattern, OpPattern)
        op = self.pattern.steps[0].op
        return OPS[op].kind if op in OPS else op

    @property
    def is_dense_op_itself(self) -> bool:
        """Whether it decides if a matmul, conv or attention runs as our kernel at all."""
        return self.is_dense and not isinstance(self.pattern, MergePattern)


@cache
def class_pattern(op_class: str) -> OpPattern:
    return OpPattern((Call(op_class, ("x0",)),))


def decision_kind_of(sample: Sample, features: Features | None = None) -> DecisionKind:
    """Pass `features` to save computing them again."""
    features = features_of(sample) if features is None else features
    decision_kind = _by_parts(sample, features)
    if "conv" not in decision_kind.classes or decision_kind.rewrite == "fold":
        return decision_kind
    word, given = next(
        (word, given) for word, given in _CONVS.items() if all(each.holds(features) for each in given)
    )
    return replace(
        decision_kind, name=decision_kind.name.replace("conv", word), given=(*decision_kind.given, *given)
    )


def _by_parts(sample: Sample, features: Features) -> DecisionKind:
    if sample.is_single_op:
        return _single_op_kind(sample, str(features["dtype"]))
    pattern = class_pattern_of(sample)
    if isinstance(pattern, MergePattern):
        return _merge(sample, pattern, features)
    if pattern:
        return DecisionKind("merge", "attention", pattern, classes=frozenset({"attention"}))
    ops = list(dict.fromkeys(_snake_case(sample.group.nodes[at].op) for at in sample.group.working_nodes))
    name = "_".join([*ops[:_OPS_IN_A_NAME], f"{len(sample.group.working_nodes)}_ops"])
    return DecisionKind("pattern", name, pattern_of(sample.group))


def _single_op_kind(sample: Sample, dtype: str) -> DecisionKind:
    """The runtime has a kernel for each type, so a label of one says nothing of another."""
    given, suffix = (Condition("dtype", "==", dtype),), f"_{dtype}" * (dtype != "f32")
    if (own := class_of(sample.group, sample.parts[0])) in VENDORED:
        pattern = class_pattern(own)
        return DecisionKind("takeover", f"take_over_{own}{suffix}", pattern, given, classes=frozenset({own}))
    name = f"take_over_{_snake_case(sample.group.nodes[0].op)}{suffix}"
    return DecisionKind("takeover", name, _single_op(sample.group), given)


def _merge(sample: Sample, pattern: MergePattern, features: Features) -> DecisionKind:
    """To replace the vendor's op is one decision, and to extend our own kernel for it is another."""
    classes = frozenset({pattern.first, pattern.second, *["siblings"] * pattern.siblings}) - {*PLAIN}
    rewrite = rewrite_of(sample)
    if rewrite == "fold":
        return DecisionKind("merge", "fold_into_conv", pattern, (), rewrite, classes)
    name = f"{pattern.first}_{'beside' if pattern.siblings else 'into'}_{pattern.second}"
    given: tuple[Condition, ...] = ()
    if not classes.isdisjoint(VENDORED):
        against_vendor = bool(features["vendor_parts"])
        name, given = (name, (_AGAINST_VENDOR,)) if against_vendor else (f"fused_{name}", (_BOTH_OURS,))
    return DecisionKind("merge", name, pattern, given, rewrite, classes)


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
