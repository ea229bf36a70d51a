"""How the engine finds and merges horizontal siblings."""

from opgraph.targets import TARGETS
from rule_export.planner.plan_graph import plan_by_rules
from tests.graphs import Builder
from tests.rule_export.cases import chain, rule

BESIDE = rule("any || any", name="beside")
CHAINS = rule("pointwise -> pointwise", name="chains", priority=0)


def planned(graph, *rules, target="cpu", **options):
    return sorted(group.nodes for group in plan_by_rules(graph, rules, target, **options).groups)


def updates(count, operands=1):
    b = Builder()
    for _ in range(count):
        b.op("Exp", b.op("Sum", *(b.input(64) for _ in range(operands))))
    return b.graph()


def test_siblings_and_edges_each_need_their_own_rule():
    assert planned(updates(2), CHAINS) == [(0, 1), (2, 3)]
    assert planned(updates(2), BESIDE) == [(0, 2), (1, 3)]
    assert planned(chain("Exp", "Neg"), BESIDE) == []


def test_horizontal_merges_come_last_whatever_their_priority():
    [group] = plan_by_rules(updates(3), [rule("any || any", priority=100), CHAINS], "cpu").groups
    assert (len(group.nodes), [each.name for each in group.rules]) == (6, ["chains", "r"])


def test_a_set_is_one_decision_and_is_halved_when_refused():
    many = rule("any || any", "siblings >= 64", evidence="gain 1 us at launches_saved = 1")
    assert [group.gain_us for group in plan_by_rules(updates(64), [CHAINS, many], "cpu").groups] == [63]
    plan = plan_by_rules(updates(64), [CHAINS, rule("any || any", "siblings <= 20")], "cpu")
    assert [len(group.nodes) for group in plan.groups] == [32] * 4
    assert [why.reason for why in plan.refusals] == ["the guard needs siblings <= 20, and siblings is 64"]


def test_a_set_is_halved_until_its_buffers_fit_a_kernel():
    rules = [rule(pattern, target="cuda") for pattern in ("any -> any", "any || any")]
    assert 32 * 11 <= TARGETS["cuda"].limits.max_total_buffers < 64 * 11
    assert list(map(len, planned(updates(64, operands=10), *rules, target="cuda"))) == [64, 64]


def test_siblings_share_an_input_or_have_shapes_that_broadcast():
    b = Builder()
    x = b.input(7)
    b.op("Add", x, b.input(3, 7)), b.op("Add", x, b.input(5, 7))
    b.op("Exp", b.input(4, 16)), b.op("Exp", b.input(16)), b.op("Exp", b.input(9))
    assert planned(b.graph(), BESIDE) == [(0, 1), (2, 3)]


def test_a_mixed_set_is_split_by_class():
    b = Builder()
    for _ in range(2):
        b.op("Exp", b.input(4, 8)), b.op("ReduceSum", b.input(4, 8), axes=(1,))
    assert planned(b.graph(), rule("reduce || pointwise")) == [(0, 1, 2, 3)]
    assert planned(b.graph(), rule("reduce || reduce")) == [(1, 3)]
    assert planned(b.graph(), BESIDE, rule("reduce || reduce", rewrite="keep")) == [(0, 2)]


def test_groups_are_no_siblings_if_one_would_wait_for_the_other():
    b = Builder()
    x = b.input(8)
    early = b.op("Exp", x)
    b.op("Add", x, b.opaque("Custom", early, like=x))
    b.op("Neg", b.opaque("Custom", b.opaque("Custom", b.opaque("Custom", x, like=x), like=x), like=x))
    assert planned(b.graph(), BESIDE) == []


def test_groups_are_no_siblings_if_a_result_would_be_held_for_long():
    b = Builder()
    x, late = b.op("Exp", b.input(8, 8)), b.op("Neg", b.input(8, 8))
    for _ in range(3):
        x = b.op("MatMul", x, b.weight(8, 8))
    b.op("Add", x, late)
    assert planned(b.graph(), BESIDE) == []


def test_a_sibling_that_cannot_be_built_does_not_stop_the_others():
    b = Builder()
    for op in ("Exp", "Neg", "Abs", "Relu"):
        b.op(op, b.input(8))
    assert planned(b.graph(), BESIDE, buildable=lambda g: all(n.op != "Relu" for n in g.nodes)) == [(0, 1)]
