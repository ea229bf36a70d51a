"""How the engine plans matmuls, convs, attention, windows and gathers."""

import pytest

from fusemine.workspace import shipped
from opgraph.fusion.families import FAMILIES, family_of
from opgraph.fusion.sample import sample_of
from opgraph.targets import TARGETS
from rule_export.language.ast import AttentionPattern, Rule
from rule_export.language.printer import format_pattern
from rule_export.lint.check import load_rules
from rule_export.match.rule_match import class_pattern_of, matches, rewrite_of
from rule_export.planner.enumerate_decisions import decisions_in
from rule_export.planner.plan_graph import fuse_all, plan_by_rules
from tests.graphs import Builder
from tests.random_families import random_family_group
from tests.rule_export.cases import attention_block, conv_norm, linear, rule

TAILS = [
    rule(f"{first} -> {second}", name=f"{first}_{second}", priority=1)
    for first in ("pointwise", "layout", "reduce")
    for second in ("pointwise", "layout", "reduce")
]
EPILOGUES = [rule(f"matmul -> {tail}", name=tail, priority=99) for tail in ("pointwise", "layout")]
BATCH = rule("matmul || matmul", rewrite="batch", name="batch")
FOLD = rule("conv -> pointwise", rewrite="fold", name="fold")


def planned(graph, *rules, **options):
    """Each group as its rewrite and its ops."""
    groups = plan_by_rules(graph, rules, "cpu", **options).groups
    return sorted(" ".join([g.rewrite, *(graph.nodes[at].op for at in g.nodes)]) for g in groups)


def refusal(graph, pattern, *rules):
    refusals = plan_by_rules(graph, rules, "cpu").refusals
    return next(why for why in refusals if why.pattern and format_pattern(why.pattern) == pattern)


def test_a_tail_forms_before_it_meets_its_matmul():
    b = Builder()
    b.op("Gelu", b.op("Add", linear(b, b.input(8, 16)), b.weight(32)))
    whole = rule("matmul -> pointwise", "vendor_parts == 1 and consumer_ops == 2", priority=99)
    single = rule("matmul -> pointwise", "consumer_ops == 1", priority=99)
    assert planned(b.graph(), *TAILS, whole) == ["fuse MatMul Add Gelu"]
    assert planned(b.graph(), *TAILS, single) == ["fuse Add Gelu"]
    assert planned(b.graph(), *TAILS) == ["fuse Add Gelu"]


def test_a_residual_goes_to_the_norm_if_that_takes_it():
    b = Builder()
    x = b.input(8, 32)
    b.op("LayerNormalization", b.op("Add", linear(b, x), x), b.weight(32), axes=(1,))
    assert planned(b.graph(), *TAILS, *EPILOGUES) == ["fuse Add LayerNormalization"]
    assert planned(b.graph(), *EPILOGUES) == ["fuse MatMul Add"]
    assert planned(b.graph(), *TAILS, *EPILOGUES, rule("matmul(x)")) == ["fuse MatMul Add"]


def test_arithmetic_goes_to_a_layout_op_before_a_reduction():
    b = Builder()
    b.op("Transpose", b.op("Exp", b.op("Softmax", b.input(8, 32), axes=(1,))), perm=(1, 0))
    pairs = [rule("any -> any", "ops == 2"), rule("reduce -> any", "ops == 2", name="first", priority=99)]
    assert planned(b.graph(), *pairs) == ["fuse Exp Transpose"]


def test_a_shared_scalar_does_not_fill_a_kernel_before_its_readers_are_whole():
    b = Builder()
    rate = b.op("Sqrt", b.input(1))
    for _ in range(3):
        x = b.op("Mul", b.input(4096), rate)
        for _ in range(29):
            x = b.op("Neg", x)
    sizes = [len(group.split()) - 1 for group in planned(b.graph(), *TAILS)]
    assert sorted(sizes) == [30, 61]


@pytest.mark.parametrize(("is_output", "expected"), [(True, "Conv Sigmoid"), (False, "Sigmoid ReduceMean")])
def test_a_conv_takes_an_activation_that_a_reduction_would_still_have_to_write(is_output, expected):
    b = Builder()
    active = b.op("Sigmoid", b.op("Conv", b.input(1, 4, 8, 8), b.weight(4, 1, 3, 3), group=4))
    graph = b.graph(b.op("ReduceMean", active, axes=(2, 3)), *[active] * is_output)
    assert planned(graph, *TAILS, rule("conv -> pointwise", priority=0)) == [f"fuse {expected}"]
    assert planned(graph, *TAILS) == ["fuse Sigmoid ReduceMean"]


def test_attention_takes_its_transposes_before_the_matmuls_do():
    around = [
        rule(pattern, priority=0) for pattern in ("attention", "layout -> attention", "attention -> layout")
    ]
    assert planned(attention_block(), *TAILS, *EPILOGUES, BATCH, *around) == [
        "batch MatMul MatMul MatMul",
        "fuse Add Transpose Add Transpose Add Transpose MatMul Mul Add Softmax MatMul Transpose",
    ]


def test_where_attention_does_not_pay_its_ops_merge_as_any_others():
    rules = [*TAILS, *EPILOGUES, BATCH, rule("attention", "sequence_length >= 64")]
    assert planned(attention_block(16), *rules) == [
        "batch MatMul Add Transpose MatMul Add Transpose MatMul Add Transpose",
        "fuse MatMul Transpose",
        "fuse Mul Add Softmax",
    ]
    why = refusal(attention_block(16), "attention", *rules)
    assert why.reason == "the guard needs sequence_length >= 64, and sequence_length is 16"
    assert "fuse MatMul Mul Add Softmax MatMul" in planned(attention_block(64), *rules)


def test_no_merge_rule_forms_attention():
    graph = attention_block()
    groups = plan_by_rules(graph, [rule("any -> any")], "cpu").groups
    assert "attention" not in {family_of(graph, group.nodes) for group in groups}
    assert refusal(graph, "attention", rule("any -> any")).kind == "uncovered"


@pytest.mark.parametrize("keeping", ["attention", "Softmax(x)", "matmul -> reduce", "pointwise -> reduce"])
def test_a_veto_stops_attention(keeping):
    rules = [rule("attention"), rule(keeping, rewrite="keep")]
    assert planned(attention_block(), *rules) == []
    assert refusal(attention_block(), "attention", *rules).kind == "veto"


def test_attention_that_cannot_be_built_leaves_its_ops_to_the_other_rules():
    def buildable(group):
        return group.family != "attention"

    assert "fuse Mul Add Softmax" in planned(
        attention_block(), rule("attention"), *TAILS, buildable=buildable
    )


def test_a_gate_is_batched_whichever_rule_comes_to_it():
    b = Builder()
    x = b.input(8, 16)
    b.op("Mul", b.op("Sigmoid", linear(b, x)), linear(b, x))
    later = rule("matmul -> pointwise", "vendor_parts == 0")
    assert planned(b.graph(), *TAILS, *EPILOGUES, BATCH) == ["batch MatMul Sigmoid MatMul Mul"]
    assert planned(b.graph(), *TAILS, later, BATCH) == ["batch MatMul Sigmoid MatMul Mul"]
    assert planned(b.graph(), rule("any -> any"), rule("any || any")) == ["fuse MatMul Sigmoid Mul"]


def test_a_producer_joins_the_batch_and_not_one_of_its_matmuls():
    b = Builder()
    x = b.op("Exp", b.input(8, 16))
    linear(b, x), linear(b, x)
    once = rule("pointwise -> matmul", priority=100)
    [group] = plan_by_rules(b.graph(), [once, BATCH], "cpu").groups
    assert (group.nodes, [each.name for each in group.rules]) == ((0, 1, 2), ["batch", "r"])


def test_matmuls_batch_by_a_shared_input_or_equal_shapes_and_never_in_a_chain():
    b = Builder()
    x = b.input(8, 16)
    linear(b, x, 4), linear(b, x, 12)
    linear(b, b.input(5, 7)), linear(b, b.input(5, 7)), linear(b, b.input(6, 7))
    linear(b, linear(b, b.input(3, 32)))
    assert [g.nodes for g in plan_by_rules(b.graph(), [BATCH], "cpu").groups] == [(0, 1), (2, 3)]


def test_matmuls_whose_results_are_needed_far_apart_are_not_batched():
    b = Builder()
    memory, x = b.input(8, 32), b.input(8, 32)
    for _ in range(2):
        x = linear(b, linear(b, linear(b, b.op("Add", b.op("Neg", x), linear(b, memory)))))
    assert planned(b.graph(), BATCH) == []


def test_a_refused_batch_says_why():
    rules = [rule("matmul || matmul", "matmul_m >= 64", rewrite="batch")]
    why = refusal(attention_block(), "matmul || matmul", *rules)
    assert (len(why.parts), why.reason) == (3, "the guard needs matmul_m >= 64, and matmul_m is 16")


@pytest.mark.parametrize("pattern", ["conv -> pointwise", "BatchNormalization(Conv(x, w), _, _, _, _)"])
def test_a_fold_comes_before_the_tail_and_needs_constant_weights(pattern):
    fold = rule(pattern, rewrite="fold", priority=0)
    assert planned(conv_norm("Relu"), *TAILS, fold) == ["fold Conv BatchNormalization"]
    assert planned(conv_norm("Relu", constant=False), *TAILS, fold) == ["fuse BatchNormalization Relu"]
    assert (
        "'fold' needs a conv with constant weights"
        in refusal(conv_norm(constant=False), pattern, fold).reason
    )


def test_a_fold_goes_on_op_by_op_and_needs_no_kernel():
    graph = conv_norm("Neg", "Relu")
    assert planned(graph, FOLD, buildable=lambda group: False) == ["fold Conv BatchNormalization Neg"]


def test_a_fold_that_takes_an_activation_is_a_kernel():
    fuse = rule("conv -> pointwise", "foldable == 0 and vendor_parts == 1")
    assert planned(conv_norm("Relu"), FOLD, fuse) == ["fuse Conv BatchNormalization Relu"]


@pytest.mark.parametrize(
    ("folding", "fusing", "expected"),
    [
        ({"evidence": "gain 9 us"}, {"evidence": "gain 5 us", "priority": 99}, "fold"),
        ({"evidence": "gain 5 us", "priority": 99}, {"evidence": "gain 9 us"}, "fuse"),
        ({"evidence": "gain 9 us", "priority": 99}, {"evidence": "gain 8 us"}, None),
        ({}, {"priority": 60}, "fuse"),
        ({}, {}, None),
    ],
)
def test_two_rewrites_of_the_same_ops_go_by_gain_and_in_doubt_neither(folding, fusing, expected):
    rules = [rule("conv -> pointwise", rewrite="fold", **folding), rule("conv -> pointwise", **fusing)]
    assert planned(conv_norm(), *rules) == ([f"{expected} Conv BatchNormalization"] if expected else [])
    assert expected or refusal(conv_norm(), "conv -> pointwise", *rules).kind == "conflict"


def test_the_library_settles_a_conflict_with_the_starter_rules():
    starter = [rule("conv -> pointwise", evidence="gain 1 ms")]
    fold = rule("conv -> pointwise", rewrite="fold", evidence="gain 1 us")
    assert planned(conv_norm(), fold, starter=starter) == ["fold Conv BatchNormalization"]


def test_each_bag_takes_its_sum_before_a_concat_can():
    b = Builder()
    rows = [b.op("Gather", b.weight(100, 8), b.input(4, 10, dtype="i64")) for _ in range(2)]
    b.op("Concat", *(b.op("ReduceSum", bag, axes=(1,), keepdims=0) for bag in rows), axis=1)
    assert planned(b.graph(), *TAILS, rule("gather -> reduce", priority=0)) == ["fuse Gather ReduceSum"] * 2


@pytest.mark.parametrize(("stride", "expected"), [(2, ["fuse Exp MaxPool"]), (1, [])])
def test_a_guard_sees_a_producer_recomputed_in_overlapping_windows(stride, expected):
    b = Builder()
    b.op("MaxPool", b.op("Exp", b.input(1, 2, 8, 8)), kernel_shape=(2, 2), strides=(stride, stride))
    assert planned(b.graph(), rule("pointwise -> window", "recompute <= 1")) == expected


@pytest.mark.parametrize(
    ("pattern", "rewrite", "expected"),
    [
        ("matmul(x)", "fuse", ["fuse FusedGemm", "fuse MatMul"]),
        ("FusedGemm(x, w, _, activation=Relu)", "fuse", ["fuse FusedGemm"]),
        ("FusedGemm(x, w, _, activation=Tanh)", "fuse", []),
        ("Exp(MatMul(x, w))", "fuse", ["fuse MatMul Exp"]),
        ("MatMul(x, a); FusedGemm(x, b)", "batch", ["batch MatMul FusedGemm"]),
        ("conv(x)", "fuse", []),
    ],
)
def test_pattern_rules_and_single_ops_name_the_vendors_ops(pattern, rewrite, expected):
    b = Builder()
    x = b.input(8, 16)
    b.op("Exp", linear(b, x)), b.op("FusedGemm", x, b.weight(16, 4), activation="Relu")
    assert planned(b.graph(), rule(pattern, rewrite=rewrite)) == expected


@pytest.mark.parametrize("family", FAMILIES[:7])
def test_fuse_all_forms_every_family(family):
    graphs = [random_family_group(family, seed) for seed in range(8)]
    assert family in {family_of(graph, g.nodes) for graph in graphs for g in fuse_all(graph, "cpu").groups}


def test_fuse_all_folds():
    assert [group.rewrite for group in fuse_all(conv_norm(), "cpu").groups] == ["fold"]


@pytest.mark.parametrize("graph", [attention_block(), conv_norm("Relu")])
def test_rules_for_the_mined_decisions_plan_as_fuse_all_does(graph):
    samples = [sample_of(graph, parts) for parts in decisions_in(graph, TARGETS["cpu"].limits)]
    rules = {
        Rule("mined", "cpu", class_pattern_of(s), (), rewrite_of(s), 50 + (rewrite_of(s) == "fold"))
        for s in samples
    }
    assert all(any(matches(each, sample) for each in rules) for sample in samples)
    assert plan_by_rules(graph, [*TAILS, *rules], "cpu").order == fuse_all(graph, "cpu").order


def test_decisions_cover_both_answers_to_attention():
    graph = attention_block()
    patterns = {
        class_pattern_of(sample_of(graph, parts)) for parts in decisions_in(graph, TARGETS["cpu"].limits)
    }
    assert AttentionPattern() in patterns
    assert {"layout -> attention", "matmul -> layout", "matmul || matmul"} <= set(
        map(format_pattern, patterns)
    )
    assert "pointwise -> pointwise" not in map(format_pattern, patterns)


@pytest.mark.parametrize("rows", [8, 256, 2048])
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("Neg", {}),
        ("Softmax", {"axes": (2,)}),
        ("ReduceSum", {"axes": (2,)}),
        ("Transpose", {"perm": (1, 0, 2)}),
    ],
)
def test_no_starter_rule_computes_a_costly_chain_again_under_a_broadcast(rows, op, attrs):
    b = Builder()
    costly = b.op("Tanh", b.op("Erf", b.op("Exp", b.input(rows, 512))))
    b.op(op, b.op("Add", costly, b.input(12, rows, 512)), **attrs)
    assert plan_by_rules(b.graph(), load_rules(shipped.RULES / "cpu.rules"), "cpu").order == (
        (0, 1, 2),
        (3, 4),
    )
