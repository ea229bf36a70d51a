"""A rule as one plain sentence."""

from __future__ import annotations

from featurize.features import FEATURES
from opgraph.targets import TARGETS
from rule_export.language.ast import OP_CLASSES, AttentionPattern, Condition, MergePattern, OpPattern, Rule
from rule_export.language.printer import format_value

_GROUPS = {
    "pointwise": "a pointwise kernel",
    "layout": "a layout kernel",
    "reduce": "a reduction",
    "window": "a pool or resize",
    "conv": "a convolution",
    "attention": "an attention kernel",
    "any": "any kernel",
}
_OPS = {**_GROUPS, "pointwise": "a pointwise op", "layout": "a layout op", "any": "any op"}
_COMPARISONS = {"==": "", "!=": "not ", "<": "under ", "<=": "at most ", ">": "over ", ">=": "at least "}
_CLAUSES = {
    "dtype": "the type is {}",
    "family": "the family is {}",
    "ops": "the group has {} ops",
    "inputs": "it reads {} tensors",
    "outputs": "it writes {} tensors",
    "elements": "its largest value has {} elements",
    "bytes_moved": "it moves {}",
    "working_set": "the tensors that it touches take {}",
    "bytes_saved": "that saves {} of memory traffic",
    "saved_share": "that saves {} of the memory traffic",
    "peak_bytes_saved": "that lowers the peak memory by {}",
    "output_shapes": "its outputs have {} different shapes",
    "strided_reads": "strided reads come to {} times its largest value",
    "producer_intensity": "the first does {} flops for each byte",
    "consumer_intensity": "the second does {} flops for each byte",
    "producer_ops": "the first has {} ops",
    "consumer_ops": "the second has {} ops",
    "edge_bytes": "what passes between them takes {}",
    "flops": "it does {} flops",
    "arithmetic_intensity": "it does {} flops for each byte",
    "max_op_cost": "its costliest op takes {} instructions",
    "recompute": "an op then runs {} times as often",
    "recompute_cost": "repeated work adds {}",
    "recompute_per_byte": "it repeats {} instructions for each byte saved",
    "flops_per_saved_byte": "it does {} flops for each byte saved",
    "strided_work": "{} instructions for each byte saved join a transposing loop",
    "reduced_work": "{} instructions for each byte saved join a reduction",
    "shortened_work": "shorter loops add {} instructions for each byte saved",
    "wide_share": "{} of its instructions are on 64-bit values",
    "reduce_spread": "its output is {} times as large as what it reduces",
    "column_extent": "a column that it goes over again has {} elements",
    "transposed_row": "a reduced row that it newly transposes has {} elements",
    "cuts": "its loops are cut in {} places",
    "net_stride": "its longest stride is {}",
    "reduce_extent": "a reduced row has {} elements",
    "reduce_rows": "it reduces {} rows",
    "contiguous_run": "it reads {} neighbours in a row",
    "inner_extent": "its inner loops run over {} elements",
    "inner_stride": "its inner stride is {}",
    "alignment": "its loops are aligned to {}",
    "siblings": "there are {} siblings",
    "sibling_bytes": "each sibling moves {}",
    "matmul_m": "the product has {} rows",
    "matmul_n": "the product has {} columns",
    "matmul_k": "each result sums {} products",
    "sequence_length": "a query meets {} keys",
    "window_size": "the window has {} positions",
}
"""Any other feature is called by its name."""
_YES_AND_NO = {
    "vendor_parts": ("that replaces a library kernel", "that replaces no library kernel"),
    "foldable": ("it folds into the weights", "it does not fold into the weights"),
    "depthwise": ("the convolution is depthwise", "the convolution is not depthwise"),
    "blocked": ("the channels are blocked", "the channels are not blocked"),
    "constant_weights": ("the weights are constant", "the weights are not constant"),
    "reduce_innermost": ("it reduces the innermost axis", "it does not reduce the innermost axis"),
    "recompute_cost": ("some work is repeated", "no work is repeated"),
    "recompute_per_byte": ("some work is repeated", "no work is repeated"),
}
_OPS_NAMED = 6


def sentence(rule: Rule) -> str:
    clauses = list(map(_clause, rule.guard))
    return _action(rule) + (f", when {listing(clauses)}." if clauses else ".")


def listing(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _action(rule: Rule) -> str:
    pattern = rule.pattern
    if isinstance(pattern, OpPattern) and len(pattern.steps) == 1:
        op = _op(pattern.steps[0].op)
        if rule.rewrite == "keep":
            return f"Leave {op} as it is"
        return f"Run {op} as our own kernel, in place of the runtime's"
    if rule.rewrite == "fold":
        return "Fold constant scales and shifts into the weights of the convolution before them"
    if rule.overrules and isinstance(pattern, MergePattern) and not pattern.siblings:
        first, second = (_GROUPS.get(name, f"a {name}") for name in (pattern.first, pattern.second))
        return (
            f"Store the result of {first}, which {TARGETS[rule.target].compiler} would inline into {second}"
        )
    subject = _subject(rule)
    if rule.rewrite == "keep":
        return f"Never fuse {subject}"
    return f"{'Batch' if rule.rewrite == 'batch' else 'Fuse'} {subject}"


def _subject(rule: Rule) -> str:
    pattern = rule.pattern
    if isinstance(pattern, AttentionPattern):
        return "two matmuls and the softmax between them"
    if isinstance(pattern, MergePattern):
        first, second = (_GROUPS.get(name, f"a {name}") for name in (pattern.first, pattern.second))
        relation = "is independent of it" if pattern.siblings else "reads its result"
        return f"{first} and {'another' if first == second else second} that {relation}"
    ops = [_op(step.op) for step in pattern.steps]
    return listing(ops) if len(ops) <= _OPS_NAMED else f"the {len(ops)} ops from {ops[0]} to {ops[-1]}"


def _op(name: str) -> str:
    return _OPS.get(name, f"a {name}") if name in OP_CLASSES else name


def _clause(condition: Condition) -> str:
    name, value = condition.feature, condition.value
    if name in _YES_AND_NO and not isinstance(value, str):
        # What it says of none, of the least that there can be, and of many.
        least, most = 1 if FEATURES[name].is_whole else 1e-12, FEATURES[name].most
        none, *some = (condition.holds({name: x}) for x in (0, least, most))
        if some == [not none] * 2:
            return _YES_AND_NO[name][none]
    is_share = FEATURES[name].unit == "share" or name == "recompute_cost"
    amount = f"{100 * float(value):g}%" if is_share else format_value(name, value)
    template = _CLAUSES.get(name, f"{name} is {{}}")
    return template.format(_COMPARISONS[condition.comparison] + amount)
