"""Each policy on the graphs that tell it from the others. The roofline's constants are made up."""

import pytest

from discovery.evaluation.best_plan import all_plans
from discovery.evaluation.policies.plan_space import PlanSpace, plan_of
from discovery.evaluation.policies.registry import baselines, gain_policy, plan_region
from discovery.evaluation.policies.roofline import Roofline
from discovery.evaluation.regions import regions_in
from discovery.mining.mine import Model
from fusemine.workspace import shipped
from kernelgen.lower.group import lowers_to_strides
from rule_export.language.ast import Call, OpPattern, Rule
from rule_export.language.parser import parse_rules
from rule_export.lint.check import load_rules
from rule_export.planner.plan_graph import fuse_all, plan_by_rules, plan_graph
from rule_export.planner.rule_policy import RulePolicy
from tests.discovery.made_up import ZOO, mining_of
from tests.graphs import Builder

POLICIES = baselines(Roofline(launch_us=0.02, flops_per_us=20_000, bytes_per_us=20_000), "cpu")


def planned(policy, builder, target="cpu"):
    space = PlanSpace(builder.group(), target)
    plan = plan_region(POLICIES.get(policy, policy), space)
    assert space.allows(plan)
    return sorted(" ".join(sorted(space.group.nodes[at].op for at in nodes)) for nodes in plan)


def under_a_broadcast(*ops):
    b = Builder()
    row = b.input(1, 256)
    for op in ops:
        row = b.op(op, row)
    b.op("Add", row, b.input(256, 256))
    return b


def two_readers(op):
    """Their loops differ, so no policy here puts them side by side."""
    b = Builder()
    shared = b.op(op, b.input(64, 256))
    b.op("ReduceSum", shared, axes=(0,))
    b.op("ReduceMax", shared, axes=(1,))
    return b


def epilogue():
    b = Builder()
    b.op("Relu", b.op("MatMul", b.op("Neg", b.input(64, 32)), b.weight(32, 48)))
    return b


@pytest.mark.parametrize("policy", POLICIES)
def test_exponentials_under_a_broadcast(policy):
    fuses = planned(policy, under_a_broadcast("Tanh", "Exp")) == ["Add Exp Tanh"]
    assert fuses == (policy in ("always", "tvm"))


@pytest.mark.parametrize("policy", ["xla", "inductor", "roofline"])
def test_a_cheap_op_is_recomputed_under_a_broadcast(policy):
    assert planned(policy, under_a_broadcast("Neg")) == ["Add Neg"]


@pytest.mark.parametrize("policy", ["xla", "inductor"])
def test_a_cheap_producer_is_copied_into_each_reader_and_a_costly_one_is_not(policy):
    assert planned(policy, two_readers("Neg")) == ["Neg ReduceMax", "Neg ReduceSum"]
    assert " ".join(planned(policy, two_readers("Exp"))).count("Exp") == 1


def test_inductor_copies_a_transcendental_on_a_gpu():
    assert planned("inductor", two_readers("Exp"), "cuda") == ["Exp ReduceMax", "Exp ReduceSum"]


def test_tvm_needs_a_post_dominator_and_never_fuses_forward_from_a_reduction():
    assert planned("tvm", two_readers("Neg")) == ["Neg", "ReduceMax", "ReduceSum"]
    b = Builder()
    x = b.op("Neg", b.input(64, 256))
    b.op("Sqrt", b.op("ReduceSum", b.op("Mul", b.op("Exp", x), b.op("Abs", x)), axes=(1,)))
    assert planned("tvm", b) == ["Abs Exp Mul Neg ReduceSum", "Sqrt"]


def test_only_tvm_among_the_compilers_gives_a_matmul_an_epilogue():
    assert planned("tvm", epilogue()) == ["MatMul Relu", "Neg"]
    assert planned("xla", epilogue()) == planned("inductor", epilogue()) == ["MatMul", "Neg", "Relu"]
    assert planned("always", epilogue()) == ["MatMul Neg Relu"]


def test_inductor_merges_siblings_and_two_reductions_where_xla_does_not():
    b = Builder()
    x = b.input(64, 256)
    b.op("ReduceSum", x, axes=(1,))
    b.op("ReduceMax", x, axes=(1,))
    assert planned("inductor", b) == ["ReduceMax ReduceSum"]
    assert planned("xla", b) == planned("tvm", b) == ["ReduceMax", "ReduceSum"]


def test_the_classifier_is_asked_about_each_merge():
    policy = gain_policy(lambda sample: 1 if len(sample.group.nodes) < 3 else -1, "cpu")
    assert sorted(map(len, map(str.split, planned(policy, under_a_broadcast("Tanh", "Exp"))))) == [1, 2]


def test_a_single_op_is_no_decision():
    single_op = Rule("take", "cpu", OpPattern((Call("matmul", ("x",)),)))
    space = PlanSpace(epilogue().group(), "cpu")
    assert plan_by_rules(space.group, [single_op], "cpu").groups
    assert plan_region(RulePolicy([single_op], "cpu"), space) == space.unfused


def test_rules_and_always_plan_as_apply_does_and_every_plan_is_legal():
    rules, models = load_rules(shipped.RULES / "cpu.rules"), mining_of("lstm", "dlrm").models
    for region in (*regions_in(models), *regions_in(models, dense=True)):
        space, group = PlanSpace(region.group, "cpu"), region.group
        applied = plan_by_rules(group, rules, "cpu", buildable=lowers_to_strides)
        assert plan_region(RulePolicy(rules, "cpu"), space) == plan_of(applied.order)
        assert plan_region(POLICIES["always"], space) == plan_of(
            fuse_all(group, "cpu", buildable=lowers_to_strides).order
        )
        assert all(space.allows(plan_region(policy, space)) for policy in POLICIES.values())


@pytest.mark.parametrize("name", POLICIES)
def test_each_baseline_answers_the_planner(name):
    for builder in (epilogue(), under_a_broadcast("Neg", "Abs", "Exp"), under_a_broadcast("Exp")):
        space = PlanSpace(builder.group(), "cpu")
        assert plan_of(plan_graph(space, POLICIES[name]).order) == plan_region(POLICIES[name], space)


def test_exhaustive_search_holds_every_partition_and_the_copies():
    chain = PlanSpace(under_a_broadcast("Neg", "Abs", "Exp").group(), "cpu")
    assert sum(map(chain.allows, all_plans(chain))) == 2**3
    fork = PlanSpace(two_readers("Neg").group(), "cpu")
    assert sorted(filter(fork.allows, all_plans(fork))) == [
        ((0,), (1,), (2,)),
        ((0,), (1, 2)),
        ((0, 1), (0, 2)),
        ((0, 1), (2,)),
        ((0, 2), (1,)),
    ]


def test_a_region_of_free_size_is_planned_and_timed_with_its_sizes_free():
    b = Builder()
    b.op("Abs", b.op("Exp", b.input("rows", 64)))
    [region] = regions_in([Model("m", ZOO, "m", b.graph(), None, {})])
    rules = parse_rules("rule r for cpu { pattern any -> any guard free_sizes >= 1 rewrite fuse }")
    free, fixed = (PlanSpace(region.group, "cpu", each) for each in (region.free, None))
    assert [plan_region(RulePolicy(rules, "cpu"), s) for s in (free, fixed)] == [((0, 1),), ((0,), (1,))]
    trial = free.trial(((0, 1),))
    assert free.key != fixed.key and all(step.free for step in (*trial.fused_steps, *trial.unfused_steps))
