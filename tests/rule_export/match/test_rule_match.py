import pytest

from featurize import features_of
from opgraph.fusion.sample import sample_of
from rule_export.language.printer import format_pattern
from rule_export.language.priority import priority
from rule_export.match.pattern_search import Search
from rule_export.match.rule_match import expected_gain_us, match_cost, matches, pattern_of
from tests.graphs import Builder
from tests.rule_export.cases import chain, rule, swiglu


def whole(graph):
    return sample_of(graph, [[at] for at in graph.working_nodes])


def block():
    b = Builder()
    x, y = b.input(4, 8), b.input(4, 8)
    total = b.op("Sub", x, y)  # 0
    scaled = b.op("Mul", 0.1, b.op("Reshape", total, shape=(2, 2, 8)))  # 2
    b.op("Softmax", scaled, axes=(2,))  # 3
    low, high = b.op("Split", total, axis=1, sizes=(4, 4))  # 4
    b.op("Div", low, b.op("LeakyRelu", high, alpha=0.2))  # 5, 6
    b.op("Clip", x, "", 6.0)  # 7
    b.op("Cast", y, to="f16")  # 8
    b.opaque("Relu", y, like=y)
    return b.graph()


@pytest.mark.parametrize(
    ("pattern", "nodes"),
    [
        ("Mul(Sub(x, y), 0.1)", (0, 2)),
        ("Mul(const, Sub(_, _))", (0, 2)),
        ("Softmax(x, axes=[-1])", (3,)),
        ("Softmax(x, axes=2)", (3,)),
        ("reduce(pointwise(any(x)))", (0, 2, 3)),
        ("d = Sub(x, y); Mul(d, c); Split(d)", (0, 2, 4)),
        ("a, b = Split(x, axis=-1); Div(a, LeakyRelu(b, alpha=0.2))", (4, 5, 6)),
        ("Sub(x, y); Clip(x, none, 6)", (0, 7)),
        ("Clip(x, _, _)", (7,)),
        ('Cast(y, to="f16"); Sub(x, y)', (0, 8)),
    ],
)
def test_patterns_that_match(pattern, nodes):
    assert list(Search(block()).matches(rule(pattern).pattern)) == [nodes]


@pytest.mark.parametrize(
    "pattern",
    [
        "Sub(x, x)",
        "Sub(x, const)",
        "Mul(x, 0.1001)",
        "Softmax(x, axes=[1])",
        "Softmax(Sub(x, y))",
        "a, b = Split(x); Div(b, LeakyRelu(a))",
        "a, b, c = Split(x)",
        "LeakyRelu(x, alpha=0.01)",
        "Div(LeakyRelu(x), y)",
        "Sub(x, y); Clip(y, none, 6)",
        "Sub(x, y); Sub(x, y)",
        "Clip(x)",
        "Clip(x, low, high)",
        "Cast(y, to=bf16)",
        "Relu(x)",
        "layout(reduce(x))",
    ],
)
def test_patterns_that_must_not_match(pattern):
    assert list(Search(block()).matches(rule(pattern).pattern)) == []


def test_a_constant_is_rounded_to_a_float_type_but_not_to_an_integer():
    b = Builder()
    b.op("Mul", b.input(4, dtype="f16"), 0.1), b.op("Mul", b.input(4, dtype="i32"), 0)
    assert list(Search(b.graph()).matches(rule("Mul(x, 0.1)").pattern)) == [(0,)]


def test_a_symmetric_pattern_is_searched_in_bounded_time():
    b = Builder()
    values = [b.input(4) for _ in range(64)]
    while len(values) > 1:
        values = [b.op("Add", *values[at : at + 2]) for at in range(0, len(values), 2)]
    assert list(Search(b.graph()).matches(pattern_of(b.group()))) == [tuple(range(63))]


def test_a_sample_must_be_the_whole_pattern():
    sample = whole(swiglu())
    assert matches(rule("Mul(y, Mul(Sigmoid(x), x))"), sample)
    assert not matches(rule("Mul(Sigmoid(x), x)"), sample)
    assert not matches(rule("pointwise -> pointwise"), sample)


def test_merge_patterns_tell_classes_direction_and_siblings_apart():
    b = Builder()
    x = b.input(4, 4)
    b.op("Exp", x), b.op("Softmax", x, axes=(1,))
    patterns = [
        "pointwise -> reduce",
        "any -> reduce",
        "reduce -> pointwise",
        "reduce || pointwise",
        "any || layout",
    ]
    edge, siblings = whole(chain("Exp", "Softmax")), whole(b.graph())
    assert [p for p in patterns if matches(rule(p), edge)] == patterns[:2]
    assert [p for p in patterns if matches(rule(p), siblings)] == patterns[3:4]


def test_the_pattern_of_a_group_reads_like_a_written_one():
    assert format_pattern(pattern_of(whole(swiglu()).group)) == "Mul(Mul(x0, Sigmoid(x0)), x1)"


def test_match_cost_weighs_each_distance_by_importance():
    measured = rule("any -> any", evidence="range elements 1 .. 63 weight 3 range ops 2 .. 2 weight 1")
    assert match_cost(measured, {"elements": 50, "ops": 2}) == 0
    assert match_cost(measured, {"elements": 255, "ops": 2}) == 1.5
    assert match_cost(measured, {"elements": 50, "ops": 11}) == 0.5


def test_only_a_measured_fuse_rule_abstains():
    sample, evidence = whole(chain("Exp", "Neg")), "range elements 1 .. 8"
    assert not matches(rule("any -> any", evidence=evidence), sample)
    assert matches(rule("any -> any", evidence=evidence, rewrite="keep"), sample)
    assert matches(rule("any -> any"), sample)


def test_gain_scales_with_the_match():
    features = features_of(whole(chain("Exp", "Neg")))
    assert expected_gain_us(rule("any -> any", evidence="gain 3 us at bytes_saved = 1 KiB"), features) == 6
    assert expected_gain_us(rule("any -> any", evidence="gain 3 ms"), features) == 3000


def test_priority_rises_with_each_of_its_terms_and_stays_in_range():
    merge, ops = rule("pointwise -> reduce"), rule("Mul(Mul(x, Sigmoid(x)), y)", "ops < 9")
    base = priority(merge.pattern, (), 0.04, 1)
    assert base == 60 / 5 + 20 * 0.2
    assert priority(ops.pattern, ops.guard, 0.04, 1) > base
    assert priority(merge.pattern, (), 0.5, 1) > base
    assert priority(merge.pattern, (), 0.04, 0.1) == base
    assert priority(ops.pattern, ops.guard, 1, 100) == 70
