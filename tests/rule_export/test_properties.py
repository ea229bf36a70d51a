"""Seeded random rules, on seeded random graphs."""

import random
import re
from dataclasses import replace

import pytest

from featurize import features_of
from featurize.registry import FEATURES
from opgraph.legality import LIMITS, why_illegal
from opgraph.plan import Planner
from opgraph.sample import sample_of
from rule_export.check import check_text
from rule_export.engine import fuse_all, plan_graph
from rule_export.guards import can_hold, facts_of
from rule_export.matching import merge_pattern_of, pattern_matches, pattern_of
from rule_export.parser import parse_rules
from rule_export.printer import format_rules
from rule_export.rules import CLASSES, COMPARISONS, Condition, Evidence, MergePattern, Range, Rule
from tests.random_graphs import random_graph

SEEDS = [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 600))]
NUMERIC = [name for name, feature in FEATURES.items() if not feature.choices]


def graph_for(seed):
    """Some nodes are made opaque, so that merges around them would cycle."""
    graph, rng = random_graph(seed, dynamic=seed % 3 == 0), random.Random(seed)
    hidden = {at for at in graph.working_nodes if rng.random() < 0.1}
    nodes = (replace(node, opaque="hidden") if at in hidden else node for at, node in enumerate(graph.nodes))
    return replace(graph, nodes=tuple(nodes))


def samples_of(graph, rng):
    """The merges of one random fixpoint, each also op by op."""
    planner, samples = Planner(graph), []
    for at in rng.choices(graph.working_nodes, k=2 * len(graph.nodes)):
        for other in planner.consumers(at)[:1]:
            if not why_illegal(planner, [at, other[0]], LIMITS["cpu"]):
                samples.append(sample_of(graph, planner.groups([at, other[0]])))
                samples.append(sample_of(graph, [[node] for node in planner.merge([at, other[0]])]))
    return samples


def random_rules(samples, rng):
    rules = []
    for number in range(rng.randint(1, 10)):
        pattern = MergePattern(*rng.choices([*CLASSES, "any", "any"], k=2), siblings=rng.random() < 0.3)
        guard = []
        if samples:
            sample = rng.choice(samples)
            pattern = rng.choice([pattern, pattern_of(sample.group)])
            for name in rng.sample(list(FEATURES), rng.choice([0, 0, 1, 2])):
                comparisons = ["==", "!="] if FEATURES[name].choices else list(COMPARISONS)
                guard.append(Condition(name, rng.choice(comparisons), features_of(sample)[name]))
        ranges = (Range(rng.choice(NUMERIC), 0, rng.random() * 1e4, rng.random()),)
        evidence = Evidence('a "b"\n', 7, rng.random(), rng.choice(NUMERIC), rng.randint(1, 9) * 256, ranges)
        name = rng.choice(["r", "rule", "é-", "a b\n"]) + str(number)
        rewrite = rng.choice(["fuse"] * 7 + ["keep"])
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
        assert why_illegal(planner, group.nodes, LIMITS["cpu"]) == ""
        planner.merge(group.nodes)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_rules_give_an_illegal_plan(seed):
    graph, rng = graph_for(seed), random.Random(seed)
    rules = random_rules(samples_of(graph, rng), rng)
    most = rng.choice([3, 5, 64])

    def buildable(group):
        return len(group.working_nodes) <= most

    plan = plan_graph(graph, rules, "cpu", buildable=buildable)
    assert_sound(graph, plan)
    assert all(len(group.nodes) <= most for group in plan.groups)
    assert plan == plan_graph(graph, rules, "cpu", buildable=buildable)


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
        for pattern in filter(None, [pattern_of(sample.group), merge_pattern_of(sample.group, sample.parts)]):
            assert pattern_matches(pattern, sample)
            assert all(fact.holds(features) for fact in facts_of(pattern))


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
