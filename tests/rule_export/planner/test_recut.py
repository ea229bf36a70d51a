import random

import pytest

from opgraph.targets import TARGETS
from rule_export.planner.facts import Facts
from rule_export.planner.merge_loop import Draft
from rule_export.planner.merge_order import PHASES, run_phases
from rule_export.planner.plan_graph import plan_by_rules, plan_graph
from rule_export.planner.policy import GainPolicy
from tests.graphs import Builder
from tests.rule_export.cases import chain, rule
from tests.rule_export.planner.test_properties import assert_sound, graph_for


def facts_of(graph):
    return Facts(graph, TARGETS["cpu"].limits)


def timed(**kernels_us):
    """It knows made-up times. A kernel that is not named takes 10 us an op, and 1 more if fused."""

    def time_us(sample, nodes):
        name = "_".join(sample.group.nodes[at].op for at in nodes)
        return kernels_us.get(name, 10 * len(nodes) + (len(nodes) > 1))

    return GainPolicy(
        lambda s: sum(time_us(s, part) for part in s.parts) - time_us(s, s.group.working_nodes),
    )


def merged_and_cut(graph, policy):
    draft = Draft(facts_of(graph), policy)
    run_phases(draft, [phase for phase in PHASES if phase.name != "cuts"])
    return draft.planner.groups(), list(plan_graph(facts_of(graph), policy).order)


def test_three_groups_join_that_pay_only_together():
    merged, recut = merged_and_cut(chain("Exp", "Softmax", "Neg"), timed(Exp_Softmax_Neg=12))
    assert merged == [(0,), (1,), (2,)] and recut == [(0, 1, 2)]


def test_a_kernel_that_outgrew_what_pays_is_cut():
    policy = timed(Exp_Neg=19, Neg_Softmax=11, Exp_Neg_Softmax=25)
    merged, recut = merged_and_cut(chain("Exp", "Neg", "Softmax"), policy)
    assert merged == [(0, 1, 2)] and recut == [(0,), (1, 2)]


def test_an_op_changes_sides_if_that_moves_fewer_bytes():
    b = Builder()
    wide = b.op("Add", b.op("Exp", b.input(64, 1)), b.input(64, 64))
    b.op("Softmax", wide, axes=(1,))
    policy = timed(Exp_Add=19, Add_Softmax=12, Exp_Add_Softmax=99)
    assert merged_and_cut(b.graph(), policy) == ([(0, 1), (2,)], [(0,), (1, 2)])


def test_a_piece_that_is_cut_off_joins_another_neighbour():
    policy = timed(Neg_Abs=19, Abs_Softmax=11, Neg_Abs_Softmax=25, LogSoftmax_Neg=11)
    merged, recut = merged_and_cut(chain("LogSoftmax", "Neg", "Abs", "Softmax"), policy)
    assert merged == [(0,), (1, 2, 3)] and recut == [(0, 1), (2, 3)]


def test_a_guard_holds_at_each_cut_and_the_pieces_name_their_rules():
    rules = [rule("pointwise -> pointwise"), rule("pointwise -> reduce", "consumer_ops == 1", name="short")]
    [group] = plan_by_rules(chain("Exp", "Neg", "Softmax"), rules, "cpu").groups
    assert (group.nodes, group.decisions) == ((1, 2), (((1,), (2,)),))
    assert [each.name for each in group.rules] == ["short"] and not group.gain_us


def test_a_cut_that_no_rule_speaks_for_is_not_made():
    b = Builder()
    b.op("Softmax", b.op("Transpose", b.op("Exp", b.input(8, 8)), perm=(1, 0)), axes=(1,))
    rules = [rule("pointwise -> layout"), rule("layout -> reduce")]
    assert plan_by_rules(b.graph(), rules, "cpu").order == ((0, 1, 2),)


def test_groups_do_not_join_across_a_cut_that_no_rule_speaks_for():
    rules = [rule("pointwise -> reduce", "ops == 3")]
    assert not plan_by_rules(chain("Exp", "Softmax", "Neg"), rules, "cpu").groups


def test_a_patterns_match_stays_whole():
    rules = [rule("Softmax(Neg(Exp(x)))"), rule("any -> any", "ops == 2")]
    assert plan_by_rules(chain("Exp", "Neg", "Softmax"), rules, "cpu").order == ((0, 1, 2),)


@pytest.mark.parametrize("seed", range(0, 40, 2))
def test_any_answers_give_a_sound_plan_of_kernels_that_can_be_built(seed):
    graph = graph_for(seed)
    policy = GainPolicy(lambda sample: random.Random(sample.key).random() - 0.35)

    def buildable(group):
        return len(group.working_nodes) != 3

    plan = plan_graph(facts_of(graph), policy, buildable)
    assert_sound(graph, plan)
    assert all(len(group.nodes) != 3 for group in plan.groups if group.rewrite != "fold")
