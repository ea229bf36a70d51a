import pytest

from opgraph.fusion.sampler import Sampler
from rule_export.language.parser import parse_rules
from rule_export.planner.plan_graph import fuse_all, plan_by_rules
from tests.graphs import Builder
from tests.rule_export.cases import EXAMPLE, chain, rule, swiglu

POINTWISE = rule("pointwise -> pointwise", name="chain")


def planned(graph, *rules, target="cpu", **options):
    return [group.nodes for group in plan_by_rules(graph, rules, target, **options).groups]


def refusal(graph, *rules, **options):
    return plan_by_rules(graph, rules, "cpu", **options).refusals[0]


def test_the_example_rules_fire_for_their_own_target_and_guard():
    rules = parse_rules(EXAMPLE)
    assert planned(swiglu(dtype="f16"), *rules, target="cuda") == [(0, 1, 2)]
    assert planned(swiglu(dtype="f16"), *rules) == []
    assert planned(swiglu(), *rules, target="cuda") == []
    assert planned(swiglu(64, "f16"), *rules, target="cuda") == []
    assert planned(chain("Exp", "Neg", "Softmax", "Abs"), *rules) == [(0, 1, 2)]


def test_a_failed_guard_is_named_with_the_actual_value():
    why = refusal(chain("Exp", "Neg"), rule("any -> any", "ops == 2 and bytes_saved >= 4 KiB"))
    assert (why.parts, why.kind, why.bytes_saved) == (((0,), (1,)), "guard", 2048)
    assert why.reason == "the guard needs bytes_saved >= 4 KiB, and bytes_saved is 2 KiB"


def test_a_rule_abstains_far_outside_its_range():
    measured = rule("any -> any", evidence="range elements 64 .. 128")
    assert planned(chain("Exp", "Neg"), measured) == [(0, 1)]
    why = refusal(chain("Exp", "Neg", shape=(64, 64)), measured)
    assert (why.kind, why.rule) == ("range", measured)
    assert "elements is 4096, far outside the measured 64 .. 128" in why.reason


def test_a_rule_abstains_on_a_type_that_it_has_no_label_of():
    assert planned(chain("Exp", "Neg"), rule("any -> any", evidence="types f32, f16")) == [(0, 1)]
    why = refusal(chain("Exp", "Neg"), rule("any -> any", evidence="gain 1 us types F16, bf16 labels 3"))
    assert (why.kind, why.reason) == ("range", "dtype is f32, and it was measured on f16, bf16")


def test_uncovered_edges_come_costliest_first():
    b = Builder()
    for size in (8, 512, 64):
        b.op("Neg", b.op("Exp", b.input(size)))
    refusals = plan_by_rules(b.graph(), [], "cpu").refusals
    assert [(r.kind, r.bytes_saved) for r in refusals] == [("uncovered", n * 8) for n in (512, 64, 8)]


def test_a_merge_that_would_cycle_is_refused():
    b = Builder()
    e = b.op("Exp", b.input(8))
    b.op("Add", e, b.opaque("Custom", e, like=e))
    for each in (POINTWISE, rule("Add(Exp(x), y)")):
        assert planned(b.graph(), each) == []
        assert "cycle" in refusal(b.graph(), each).reason


def test_views_join_for_free_also_with_symbolic_shapes():
    b = Builder()
    b.op("Neg", b.op("Reshape", b.op("Exp", b.input("N", 8)), shape=(-1,)))
    for pattern in ("Neg(Exp(x))", "any -> any"):
        guarded = rule(pattern, "elements >= 100")
        assert planned(b.graph(N=13), guarded) == [(0, 2)]
        assert planned(b.graph(N=12), guarded) == []


# Softmax and LogSoftmax reduce different rows here, so Exp can join only one of them.
CONTESTED = chain("Softmax", "Exp", "LogSoftmax")


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ({"priority": 60}, {"evidence": "gain 9 us"}, (0, 1)),
        ({}, {"priority": 60}, (1, 2)),
        ({"evidence": "gain 1 us"}, {"evidence": "gain 2 us"}, (1, 2)),
        ({}, {}, (0, 1)),
    ],
)
@pytest.mark.parametrize(
    "patterns", [("reduce -> pointwise", "pointwise -> reduce"), ("Exp(Softmax(x))", "LogSoftmax(Exp(x))")]
)
def test_overlaps_go_by_priority_then_gain_then_graph_order(patterns, left, right, expected):
    rules = [rule(patterns[0], **left), rule(patterns[1], **right)]
    assert planned(CONTESTED, *rules) == planned(CONTESTED, *reversed(rules)) == [expected]


def test_library_rules_go_before_starter_rules():
    starter = [rule("reduce -> pointwise", priority=99)]
    assert planned(CONTESTED, rule("pointwise -> reduce", priority=1), starter=starter) == [(1, 2)]
    assert planned(CONTESTED, starter=starter) == [(0, 1)]


@pytest.mark.parametrize("fusing", ["any -> any", "Mul(Mul(x, Sigmoid(x)), y)"])
@pytest.mark.parametrize("keeping", ["pointwise -> pointwise", "Mul(Mul(x, Sigmoid(x)), y)"])
def test_a_veto_always_wins(fusing, keeping):
    fuse = rule(fusing, priority=100, evidence="gain 1 ms")
    veto = rule(keeping, "elements > 100", rewrite="keep", priority=0)
    assert planned(swiglu(), fuse, veto) == planned(swiglu(), fuse, starter=[veto]) == []
    assert refusal(swiglu(), fuse, veto).kind == "veto"
    assert planned(swiglu(100), fuse, veto) == [(0, 1, 2)]


def test_a_single_op_is_for_an_op_that_stays_alone():
    graph, single_op = chain("Exp", "Softmax", "Neg"), rule("Softmax(x)")
    assert planned(graph, single_op) == [(1,)]
    assert planned(graph, single_op, rule("pointwise -> reduce")) == [(0, 1)]
    assert planned(graph, single_op, rule("reduce(x)", rewrite="keep")) == []
    assert planned(graph, single_op, buildable=lambda group: False) == []


def test_a_pattern_joins_merged_groups_and_merging_goes_on():
    graph = chain("Abs", "Exp", "Softmax", "Transpose")
    rules = [POINTWISE, rule("Softmax(Exp(x))", name="ops"), rule("reduce -> layout", "ops > 3", name="late")]
    [group] = plan_by_rules(graph, rules, "cpu").groups
    assert (group.nodes, [each.name for each in group.rules]) == ((0, 1, 2, 3), ["chain", "ops", "late"])


def test_a_pattern_inside_a_merged_group_changes_nothing():
    assert planned(chain("Abs", "Exp", "Neg"), POINTWISE, rule("Exp(Abs(x))", priority=100)) == [(0, 1, 2)]


def test_a_pattern_is_judged_against_the_plan_of_the_merge_rules():
    graph, pattern = chain("Abs", "Exp", "Softmax"), rule("Softmax(Exp(Abs(x)))", "launches_saved == 2")
    assert planned(graph, pattern) == [(0, 1, 2)]
    assert planned(graph, pattern, POINTWISE) == [(0, 1)]


def test_a_pattern_does_not_drag_a_costly_producer_under_a_broadcast():
    b = Builder()
    b.op("Add", b.input(64, 8), b.op("Neg", b.op("Exp", b.input(8))))
    b.op("Softmax", b.nodes[-1].outputs[0], axes=(1,))
    once = rule("pointwise -> pointwise", "recompute <= 1")
    assert planned(b.graph(), once, rule("Softmax(Add(x, y))")) == [(0, 1), (2, 3)]


@pytest.mark.parametrize(("gain", "expected"), [("20 us", (1, 2)), ("11 us", (0, 1)), ("5 us", (0, 1))])
def test_a_pattern_undoes_a_merge_only_for_a_clearly_larger_gain(gain, expected):
    rules = [
        rule("reduce -> pointwise", evidence="gain 10 us"),
        rule("LogSoftmax(Exp(x))", evidence=f"gain {gain}"),
    ]
    plan = plan_by_rules(CONTESTED, rules, "cpu")
    assert [group.nodes for group in plan.groups] == [expected]
    assert ("conflict" in {why.kind for why in plan.refusals}) == (expected == (0, 1))


def test_the_gain_of_a_group_is_that_of_its_merges():
    [group] = plan_by_rules(
        chain("Abs", "Exp", "Neg"), [rule("any -> any", evidence="gain 2 us")], "cpu"
    ).groups
    assert (group.gain_us, len(group.rules)) == (4, 1)


def test_buildable_is_asked_about_final_groups_only():
    asked = []
    fuse_all(chain("Abs", "Exp", "Neg"), "cpu", buildable=lambda group: not asked.append(len(group.nodes)))
    assert asked == [3]


def test_a_group_that_cannot_be_built_is_planned_again_in_pieces():
    def buildable(group):
        return not {"Abs", "Neg"} <= {node.op for node in group.nodes}

    plan = fuse_all(chain("Abs", "Exp", "Neg", "Relu"), "cpu", buildable=buildable)
    assert [group.nodes for group in plan.groups] == [(0, 1), (2, 3)]
    assert [why.reason for why in plan.refusals] == ["no kernel can be generated for it"]


@pytest.mark.parametrize("pattern", ["any -> any", "any || any", "Neg(x); Abs(x)"])
def test_a_value_with_many_readers_costs_each_a_few_samples(pattern, monkeypatch):
    b = Builder()
    hub = b.op("Exp", b.input(8))
    for at in range(200):
        b.op(("Neg", "Abs")[at % 2], hub)
    samples, sample_of = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *args: samples.append(args) or sample_of(*args))
    assert planned(b.graph(), rule(pattern, "elements > 1"))
    assert len(samples) < 200 * 15
