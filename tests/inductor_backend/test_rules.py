"""Rules for Inductor are learned and exported without PyTorch."""

import ast
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from discovery.dataset.table import label_table
from discovery.metrics.label_regret import fired
from discovery.sampling.label_source import Source
from discovery.starter import starter_rules as learned_from
from featurize import features_of
from fusemine.approval.rules_in_use import rules_in_use
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.labels.parquet import read_labels
from gpu_profiler.labels.store import LabelStore
from rule_export.exporters.registry import EXPORTERS
from tests.fusemine.running import error_of, run_json, write_graph
from tests.rule_export.cases import rule
from tests.rule_export.exporters.test_registry import assert_clean

TARGET = "inductor_cpu"


@pytest.fixture(scope="module")
def shipped_labels():
    return read_labels(shipped.LABELS / f"{TARGET}.parquet")


def with_times(shipped_labels, inlining_loses):
    labels, origins = shipped_labels
    times = {True: (20.0,) * 5, False: (9.0,) * 5}
    made_up = [
        replace(
            x, fused_rounds_us=times[inlining_loses(features_of(x.sample))], unfused_rounds_us=(10.0,) * 5
        )
        for x in labels[::2]
    ]
    return label_table(made_up, origins), Source(LabelStore(), labels[0].device)


def test_the_rules_store_just_where_inlining_loses(shipped_labels):
    table, source = with_times(shipped_labels, lambda features: features["recompute"] > 2)
    rules = learned_from(table, source)
    assert {(each.target, each.rewrite) for each in rules} == {(TARGET, "keep")}
    assert (fired(rules, table) == (table["recompute"] > 2)).mean() > 0.98
    assert all(each.evidence.gain_us > 0 for each in rules)


def test_no_rule_repeats_the_default(shipped_labels):
    assert learned_from(*with_times(shipped_labels, lambda features: False)) == []


def test_no_shipped_label_is_of_a_held_out_program(shipped_labels):
    models = {origin.model for origins in shipped_labels[1].values() for origin in origins}
    held_out = {path.stem for path in shipped.HELD_OUT_PROGRAMS.iterdir()}
    assert len(held_out) >= 10 and len(models) >= 20 and models.isdisjoint(held_out)


def test_the_shipped_labels_of_each_target_stay_apart_in_one_store(shipped_labels):
    ours = pq.read_table(shipped.LABELS / "cpu.parquet", columns=["fingerprint"])["fingerprint"].unique()
    assert {label.device.fingerprint for label in shipped_labels[0]}.isdisjoint(ours.to_pylist())


def test_the_module_needs_only_pytorch(tmp_path):
    result = run_json(tmp_path, "export", "--format", "inductor", "--starter", "-o", "rules.py")
    assert result["rules"] == result["patterns"] > 0 and result["notes"] == []
    assert_clean(text := (tmp_path / "rules.py").read_text())
    nodes = list(ast.walk(ast.parse(text)))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(
    ("format_name", "own", "why"),
    [
        ("inductor", rule("any -> any"), "it is for cpu"),
        ("tvm", rule("any -> any", rewrite="keep", target=TARGET), "it is for inductor_cpu"),
        ("inductor", rule("any -> any", target=TARGET), "takes only `keep`"),
        ("inductor", rule("Mul(x, Cos(y))", rewrite="keep", target=TARGET), "only patterns such as"),
        ("inductor", rule("any -> any", "live_values > 2", rewrite="keep", target=TARGET), "live_values"),
    ],
)
def test_a_rule_that_a_module_cannot_follow_is_left_out(format_name, own, why):
    exported = EXPORTERS[format_name]([own], ())
    assert exported.left_out == 1 and why in exported.notes[0] and own.id not in exported.text


def test_its_starter_rules_are_apart_from_ours(tmp_path):
    ours, theirs = (rules_in_use(Workspace.at(tmp_path), compiler=name).starter for name in ("", "Inductor"))
    assert {each.target for each in theirs} == {TARGET} and TARGET not in {each.target for each in ours}


def test_an_onnx_model_or_an_option_for_onnx_runtime_is_refused(tmp_path):
    model = write_graph(tmp_path / "m.onnxtxt", "(float[8] x) => (float[8] y)", "y = Abs(x)")
    assert "m.onnxtxt: Inductor compiles PyTorch" in error_of(
        tmp_path, "bench", model, "--compiler", "inductor"
    )
    assert "--raw does not apply" in error_of(tmp_path, "bench", model, "--compiler", "inductor", "--raw")
