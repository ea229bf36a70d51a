"""Seeded random rules, on seeded random graphs."""

import random
import re
from dataclasses import replace

import pytest

from featurize import features_of
from featurize.features import FEATURES
from featurize.recompute import Repeats
from opgraph.fusion.conv_fold import fold_of
from opgraph.fusion.group import cut
from opgraph.fusion.legality import why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import sample_of
from opgraph.targets import TARGETS
from rule_export.language.ast import (
    CLASSES,
    COMPARISONS,
    Condition,
    Evidence,
    MergePattern,
    Range,
    Rule,
    connected_steps,
)
from rule_export.language.guard_logic import can_hold, facts_of
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules
from rule_export.lint.check import check_text
from rule_export.match.rule_match import class_pattern_of, matches, pattern_matches, pattern_of, rewrite_of
from rule_export.planner.enumerate_decisions import decisions_in
from rule_export.planner.plan_graph import fuse_all, plan_by_rules
from tests.random_families import random_family_graph
from tests.random_graphs import random_graph

SEEDS = [*range(50), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(50, 400))]
NUMERIC = [name for name, feature in FEATURES.items() if not feature.choices]


def graph_for(seed):
    """Some nodes are made opaque, so that merges around them would cycle."""
    grow = random_family_graph if seed % 2 else random_graph
    graph, rng = grow(seed, dynamic=seed % 3 == 0), random.Random(seed)
    hidden = {at for at in graph.working_nodes if rng.random() < 0.1}
    nodes = (replace(node, opaque="hidden") if at in hidden else node for at, node in enumerate(graph.nodes))
    return replace(graph, nodes=tuple(nodes))


def samples_of(graph, rng):
    """The merges of one random fixpoint, each also op by op, and the engine's own decisions."""
    planner, samples = (
        Planner(graph),
        [sample_of(graph, parts) for parts in decisions_in(graph, TARGETS["cpu"].limits)],
    )
    for at in rng.choices(graph.working_nodes, k=2 * len(graph.nodes)):
        for other in planner.consumers(at)[:1]:
            if not why_illegal(planner, [at, other[0]], TARGETS["cpu"].limits):
                samples.append(sample_of(graph, planner.groups([at, other[0]])))
                samples.append(sample_of(graph, [[node] for node in planner.merge([at, other[0]])]))
    return samples


def is_nameable(sample):
    """A pattern of ops is connected, and no larger than one part of a kernel."""
    steps = pattern_of(sample.group).steps
    return len(connected_steps(pattern_of(sample.group))) == len(steps) <= TARGETS["cpu"].limits.max_ops


def random_rules(samples, rng):
    rules = []
    for number in range(rng.randint(1, 10)):
        pattern = MergePattern(*rng.choices([*CLASSES, "any", "any"], k=2), siblings=rng.random() < 0.3)
        guard, rewrite = [], rng.choice(["fuse"] * 7 + ["keep", "batch", "fold"])
        if samples:
            sample = rng.choice(samples)
            own = [class_pattern_of(sample) or pattern, *[pattern_of(sample.group)] * is_nameable(sample)]
            pattern, rewrite = rng.choice([(pattern, rewrite), *((p, rewrite_of(sample)) for p in own)])
            rewrite = "keep" if rng.random() < 0.08 else rewrite
            for name in rng.sample(list(FEATURES), rng.choice([0, 0, 1, 2])):
                comparisons = ["==", "!="] if FEATURES[name].choices else list(COMPARISONS)
                guard.append(Condition(name, rng.choice(comparisons), features_of(sample)[name]))
        ranges = (Range(rng.choice(NUMERIC), 0, rng.random() * 1e4, rng.random()),)
        evidence = Evidence('a "b"\n', 7, rng.random(), rng.choice(NUMERIC), rng.randint(1, 9) * 256, ranges)
        if rng.random() < 0.5:
            peaks = {"unfused_peak_bytes": rng.randrange(1 << 30), "fused_peak_bytes": rng.randrange(9) << 19}
            evidence = replace(evidence, note='no "Tensor Cores"', **peaks)
        name = rng.choice(["r", "rule", "é-", "a b\n"]) + str(number)
        rules.append(
            Rule(
                name, "cpu", pattern, tuple(guard), rewrite, rng.randint(0, 100), rng.choice([None, evidence])
            )
        )
    return rules


def assert_sound(graph, plan):
    position = {at: step for step, nodes in enumerate(plan.order) for at in nodes}
    assert sorted(at for nodes in plan.order for at in nodes) == list(graph.working_nodes)
    for value, readers in graph.readers.items():
        if value in graph.producer:
            assert all(position[graph.producer[value]] <= position[reader] for reader in readers)
    assert {nodes for nodes in plan.order if len(nodes) > 1} <= {group.nodes for group in plan.groups}
    planner = Planner(graph)
    for group in plan.groups:
        assert why_illegal(planner, group.nodes, TARGETS["cpu"].limits) == ""
        planner.merge(group.nodes)
        whole = cut(graph, group.nodes).group
        assert group.rewrite != "fold" or fold_of(whole)
        assert group.rewrite != "batch" or whole.family == "batched_matmul"


@pytest.mark.parametrize("seed", SEEDS)
def test_no_rules_give_an_illegal_plan(seed):
    graph, rng = graph_for(seed), random.Random(seed)
    rules = random_rules(samples_of(graph, rng), rng)
    most = rng.choice([3, 5, 64])

    def buildable(group):
        return len(group.working_nodes) <= most

    plan = plan_by_rules(graph, rules, "cpu", buildable=buildable)
    assert_sound(graph, plan)
    assert all(len(group.nodes) <= most for group in plan.groups if group.rewrite != "fold")
    assert plan == plan_by_rules(graph, rules, "cpu", buildable=buildable)


@pytest.mark.parametrize("seed", SEEDS)
def test_fuse_all_leaves_only_illegal_edges(seed):
    graph = graph_for(seed)
    plan = fuse_all(graph, "cpu")
    assert_sound(graph, plan)
    assert {refusal.kind for refusal in plan.refusals} <= {"legality"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sample_matches_its_own_patterns_and_what_check_assumes_of_them(seed):
    for sample in samples_of(graph_for(seed), random.Random(seed)):
        features = features_of(sample)
        assert can_hold([Condition(name, "==", value) for name, value in features.items()])
        ops = pattern_of(sample.group) if is_nameable(sample) else None
        for pattern in filter(None, [ops, class_pattern_of(sample)]):
            assert pattern_matches(pattern, sample)
            assert matches(Rule("own", "cpu", pattern, (), rewrite_of(sample)), sample)
            assert [fact for fact in facts_of(pattern, rewrite_of(sample)) if not fact.holds(features)] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_the_miners_estimate_of_repeated_work_agrees_with_the_feature(seed):
    graph = graph_for(seed)
    planner, repeats = Planner(graph), Repeats(graph)
    for at in graph.working_nodes:
        for other in planner.consumers(at)[:1]:
            if not why_illegal(planner, [at, other[0]], TARGETS["cpu"].limits):
                parts = planner.groups([at, other[0]])
                feature = features_of(sample_of(graph, parts))["recompute_per_byte"]
                assert (repeats.per_byte(parts) > 0) == (feature > 0)
                planner.merge([at, other[0]])


@pytest.mark.parametrize("seed", SEEDS)
def test_printed_rules_read_back_and_damaged_ones_only_give_problems(seed):
    rng = random.Random(seed)
    rules = random_rules(samples_of(graph_for(seed), rng), rng)
    text = format_rules(rules)
    assert parse_rules(text) == rules
    assert [each.id for each in parse_rules(text)] == [each.id for each in rules]
    for _ in range(5):
        words = re.findall(r"\s+|\w+|\W", text)
        words[rng.randrange(len(words))] = rng.choice([*words, "", "\0", "inf", "_", "none", "-1", "any"])
        damaged = "".join(words)
        assert all(0 < problem.line <= damaged.count("\n") + 1 for problem in check_text(damaged).problems)
