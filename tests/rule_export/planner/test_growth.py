"""Work is counted in calls, which a loaded machine does not change. `benchmarks.scale` has the times."""

import cProfile

import pytest

from discovery.mining.enumerate_merges import walk
from opgraph.onnx_io.importer import load
from opgraph.targets import TARGETS
from rule_export.language.parser import parse_rules
from rule_export.planner.plan_graph import plan_by_rules
from tests.made_models import LARGE, RULES, write_large


@pytest.mark.slow
@pytest.mark.parametrize("shape", LARGE)
def test_work_follows_the_size_of_the_graph(shape, tmp_path):
    def calls(nodes):
        write_large(tmp_path / "m.onnx", shape, nodes)
        graph, rules = load(tmp_path / "m.onnx").graph, parse_rules(RULES)
        with cProfile.Profile() as profile:
            walk(graph, TARGETS["cpu"].limits)
            plan_by_rules(graph, rules, "cpu")
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1200) < 3.6 * calls(400)
