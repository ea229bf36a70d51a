"""The compilers that get a Python module, and what each cannot express."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from opgraph.ops.table import OPS
from opgraph.targets import TARGETS
from rule_export.exporters.standalone.features import FEATURES
from rule_export.exporters.standalone.tables import RUNTIME_OPS
from rule_export.language.ast import ANYTHING, OMITTED, Attribute, Call, MergePattern, OpPattern, Rule
from rule_export.match.rule_match import measured_types


@dataclass(frozen=True)
class Compiler:
    ir: str
    about: str
    """The module's docstring."""
    files: tuple[str, ...]
    """Of `standalone/`: its reader, and its entry points."""
    entry_points: tuple[str, ...]
    missing_ops: Collection[str] = ()
    unread: Collection[str] = ()
    """Attributes that its reader does not give, as `Op.name`, or `name` for every op."""
    respell: Callable[[Call], Call] = lambda call: call
    """Gives an op of a pattern as the compiler's importer writes it."""
    replaces_ops: bool = True
    """False if it generates every kernel, and so has no library kernel to replace."""
    measured_in: str = ""
    """The `Target.compiler` whose rules it takes."""
    checks: Mapping[str, str] = field(default_factory=dict)
    """Code to put after a line of the imports."""


MISSING_FEATURES: Mapping[str, str] = {}
"""For each feature that `standalone/features.py` lacks, why, as in "needs a kernel's schedule"."""

_FILLED_WITH_ZEROS = ("LayerNormalization", "QuantizeLinear", "DequantizeLinear")
"""TVM's importer gives them zeros for an omitted third operand."""
_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_UNREAD = """
    coordinates rounding up down starts ends steps sizes shape repeats value output_padding Slice.axes
"""
_UNREAD_IN_RELAX = """
    pads dilations ceil_mode count_include_pad mode beta transA transB Gemm.alpha Elu.alpha HardSigmoid.alpha
    Swish.alpha InstanceNormalization.epsilon
"""
_NOT_IN_RELAX = """
    Mean Softsign Mish ThresholdedRelu Celu Selu ReduceL1 ReduceSumSquare ReduceLogSum ReduceLogSumExp
    QuickGelu BiasGelu FastGelu SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""


KNOWN_TORCH = "2.13"
_TORCH_CHECK = f"""
if not torch.__version__.startswith("{KNOWN_TORCH}."):
    raise ImportError(
        f"These rules need the Inductor of PyTorch {KNOWN_TORCH}, and this is {{torch.__version__}}. "
        "Compile without them, or export them from a fusemine that knows that version.")

"""
"""It comes before any import that another version may lack."""


def _in_relax(call: Call) -> Call:
    if call.op in _FILLED_WITH_ZEROS and call.operands[2:] in ((), (OMITTED,)):
        return replace(call, operands=(*call.operands[:2], ANYTHING))
    if call.op == "Reciprocal":
        return replace(call, op="Div", operands=(1.0, *call.operands))
    if call.op in _GLOBAL_POOLS:
        attrs: dict[str, Attribute] = {"axes": (2.0, 3.0), "keepdims": 1.0, **dict(call.attrs)}
        return replace(call, op=_GLOBAL_POOLS[call.op], attrs=tuple(attrs.items()))
    return call


COMPILERS: Mapping[str, Compiler] = {
    "onnxscript": Compiler(
        "ONNX",
        """Fusion rules for onnxscript, written by `fusemine export`. Needs only onnxscript.

`rewrite(model)` moves each group that the rules form into a function of the domain `fusemine`, named after
the ops that it holds. The model still runs anywhere. It gets faster only in a backend that compiles such
functions: ONNX Runtime inlines them.
""",
        ("onnx_reader", "onnx_rewriter"),
        ("rewrite", "rewrite_rules", "RULES"),
        unread=_UNREAD.split(),
    ),
    "tvm": Compiler(
        "Relax",
        """Fusion rules for Apache TVM's Relax, written by `fusemine export`. Needs only TVM.

`tvm.compile(fuse(module), target)` builds each group that the rules form as one kernel.
`partition(module)` makes composite functions of them instead, for a code generator of your own.
""",
        ("relax_reader", "relax_passes", "relax_patterns"),
        ("fuse", "partition", "patterns", "PATTERNS"),
        missing_ops=_NOT_IN_RELAX.split(),
        unread=(_UNREAD + _UNREAD_IN_RELAX).split(),
        respell=_in_relax,
        replaces_ops=False,
    ),
    "inductor": Compiler(
        "Inductor",
        """Rules for PyTorch's Inductor, written by `fusemine export`. Needs only PyTorch.

    torch.compile(model, options=options())

Inductor inlines a value into its readers, and so may compute it many times. Where a rule matches, the value
is stored instead. A pattern names the class of the ops that compute it, and then that of its readers.
""",
        ("fx_sites", "fx_reader", "inductor_hooks", "inductor_options"),
        ("options",),
        measured_in="Inductor",
        checks={"import torch\n": _TORCH_CHECK},
    ),
}


def expressed(rule: Rule, compiler: Compiler) -> tuple[Rule | None, str]:
    """The rule as it goes out, or None, and a note if that is not the rule itself.

    A veto loses only what cannot be tested, so that it still holds wherever it did.
    """
    if reason := _why_foreign(rule, compiler):
        return None, f"Rule {rule.name!r} is left out: {reason}."
    steps = rule.pattern.steps if isinstance(rule.pattern, OpPattern) else ()
    for op in (step.op for step in steps):
        if op in RUNTIME_OPS:
            return None, f"Rule {rule.name!r} is left out: only ONNX Runtime's optimiser writes {op}."
        if op in compiler.missing_ops:
            return None, f"Rule {rule.name!r} is left out: {compiler.ir} has no op of its own for {op}."
    missing = [name for name in features_of(rule) if name not in FEATURES]
    unread = [(step.op, key) for step in steps for key, _ in step.attrs if _is_unread(step.op, key, compiler)]
    reasons = [
        *(
            f"the feature {name} {MISSING_FEATURES.get(name, 'is defined outside fusemine')}"
            for name in missing
        ),
        *(f"the module does not read the {key} of {op} in {compiler.ir}" for op, key in unread),
    ]
    if (spelled := tuple(map(compiler.respell, steps))) != steps:
        rule, steps = replace(rule, pattern=OpPattern(spelled)), spelled
    if not reasons:
        return rule, ""
    if rule.rewrite != "keep":
        return None, f"Rule {rule.name!r} is left out: {reasons[0]}."
    guard = tuple(condition for condition in rule.guard if condition.feature in FEATURES)
    wider = replace(rule, guard=guard, evidence=None)
    if steps:
        wider = replace(wider, pattern=OpPattern(tuple(_readable(step, compiler) for step in steps)))
    return wider, f"The veto {rule.name!r} holds more widely: {reasons[0]}."


def _why_foreign(rule: Rule, compiler: Compiler) -> str:
    """A rule for another compiler's kernels goes only to that one, and only as a veto of an edge."""
    target = TARGETS[rule.target]
    if target.compiler != compiler.measured_in:
        return f"it is for {rule.target}"
    if target.compiler and not rule.overrules:
        return f"{target.compiler} fuses by default, and takes only `keep`"
    if target.compiler and (not isinstance(rule.pattern, MergePattern) or rule.pattern.siblings):
        return f"{target.compiler} takes only patterns such as `pointwise -> any`"
    unknown = [name for name in features_of(rule) if name in target.unknown_features]
    return f"the module cannot compute {unknown[0]} as the labels have it" if unknown else ""


def features_of(rule: Rule) -> Iterator[str]:
    yield from (condition.feature for condition in rule.guard)
    if measured_types(rule):
        yield "dtype"
    if rule.evidence:
        yield from (measured.feature for measured in rule.evidence.ranges)
        yield from filter(None, [rule.evidence.scales_with])


def _is_unread(op: str, key: str, compiler: Compiler) -> bool:
    return op in OPS and (key in compiler.unread or f"{op}.{key}" in compiler.unread)


def _readable(step: Call, compiler: Compiler) -> Call:
    return replace(
        step, attrs=tuple(pair for pair in step.attrs if not _is_unread(step.op, pair[0], compiler))
    )
