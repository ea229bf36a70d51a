"""Which rules are picked, on made-up times whose law is known."""

from dataclasses import replace
from functools import cache
from itertools import islice

import pytest

from discovery.dataset.decision_kind import decision_kind_of
from discovery.dataset.table import decisions, label_table
from discovery.learning.classifier import calibrated, train
from discovery.learning.distill import Distiller, distil
from discovery.metrics.diff_rules import with_changes
from discovery.metrics.label_regret import fired, score
from discovery.mining.mine import Mined
from discovery.sampling.epilogues import with_epilogues
from discovery.sampling.queue import in_order
from discovery.starter import read_source, starter_rules
from featurize import features_of
from fusemine.gpu_check.family_cases import conv_relu
from gpu_profiler.labels.label import DeviceInfo, KernelInfo, Origin
from gpu_profiler.labels.parquet import export_labels
from gpu_profiler.labels.store import LabelStore
from opgraph.fusion.sample import library_parts, op_by_op, sample_of
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_pattern, format_rules
from rule_export.lint.overlap import overlaps
from rule_export.match.rule_match import matches
from tests.discovery.made_up import DEVICE, label_of, mining_of
from tests.discovery.review.made_up import discovery
from tests.graphs import Builder

ORIGINS = (Origin("made_up", "made_up", 1, own_shapes=True),)


@cache
def offers():
    return tuple(islice(in_order(mining_of("lstm", "dlrm")), 300))


def table_of(speedup_of, samples=None):
    mined = offers() if samples is None else [Mined(sample, ORIGINS) for sample in samples]
    labels = [label_of(each.sample, speedup_of(each.sample)) for each in mined]
    return decisions(label_table(labels, {each.sample.key: each.origins for each in mined}))


def rules_from(table, earlier=(), most=40):
    return distil(table, Distiller(train(table, 0), DEVICE, earlier), most, places=len(table))


def lone(op, size):
    b = Builder()
    b.op(op, b.input(size, 64))
    return op_by_op(b.group())


def matmul_and_bias(rows, width=64, dtype="f32"):
    b = Builder()
    product = b.op("MatMul", b.input(rows, 64, dtype=dtype), b.weight(64, width, dtype=dtype))
    b.op("Add", product, b.input(width, dtype=dtype))
    return sample_of(b.graph(), [[0], [1]])


def chain(rows):
    b = Builder()
    b.op("Neg", b.op("Exp", b.input(rows, 64)))
    return sample_of(b.graph(), [[0], [1]])


def test_single_ops_that_share_a_guard_become_one_rule():
    costly, cheap = ("Exp", "Tanh", "Erf", "Sigmoid", "Log"), ("Neg", "Abs", "Relu")
    samples = [lone(op, size) for op in (*costly, *cheap) for size in (2**power for power in range(1, 15))]
    [rule] = rules_from(table_of(lambda s: 2 if s.group.nodes[0].op in costly else 0.9, samples))
    assert (rule.name, format_pattern(rule.pattern)) == ("take_over_pointwise_if_costly", "pointwise(x0)")
    assert [matches(rule, lone(op, 100)) for op in ("Softplus", "Abs")] == [True, False]


def test_a_small_steady_win_over_the_vendor_s_matmul_is_a_rule_and_a_small_steady_loss_is_none():
    samples = [matmul_and_bias(rows) for rows in range(16, 400, 32)]
    [rule] = rules_from(table_of(lambda s: 1.04, samples))
    assert matches(rule, matmul_and_bias(1500))
    assert not rules_from(table_of(lambda s: 0.96, samples))


def test_a_rule_speaks_only_for_the_types_that_it_has_labels_of():
    dtypes = ("f32", "bf16", "f16")
    samples = [matmul_and_bias(rows, dtype=dtype) for rows in range(16, 400, 32) for dtype in dtypes[:2]]
    [rule] = parse_rules(format_rules(rules_from(table_of(lambda s: 1.3, samples))))
    unseen = [matmul_and_bias(100, dtype=dtype) for dtype in dtypes]
    assert [matches(rule, sample) for sample in unseen] == [True, True, False]
    table = table_of(lambda s: 1.3, unseen)
    assert set(table["dtype"][fired([rule], table)]) == {"f32", "bf16"}


def test_a_family_that_loses_is_left_alone():
    table = table_of(lambda s: 0.96 if decision_kind_of(s).name.endswith("matmul") else 1.5)
    fused = fired(rules_from(table), table)
    lost = (table["verdict"] == "loss").to_numpy()
    assert lost.sum() > 10 and not fused[lost].any() and fused[~lost].mean() > 0.85


def test_a_merge_must_beat_taking_its_gather_over():
    merges = [
        mined.sample for mined in offers() if decision_kind_of(mined.sample).name == "gather_into_reduce"
    ]
    rivals = [rival for merge in merges for rival in library_parts(merge).values()]

    def fuses(single_op_speedup):
        table = table_of(lambda s: single_op_speedup if s.is_single_op else 1.3, [*merges, *rivals])
        return any(matches(rule, merge) for rule in rules_from(table) for merge in merges)

    assert fuses(1.0) and not fuses(1.8)


def test_the_set_is_cut_to_its_most_useful_rules():
    table = table_of(lambda s: 1.5)
    few, every = (score(table, fired(rules_from(table, most=most), table)) for most in (3, 40))
    assert len(rules_from(table, most=3)) == 3 and every.regret < few.regret


def test_fusing_into_a_conv_is_kept_apart_from_folding():
    def conv_then(op, size):
        b = Builder()
        conv = b.op("Conv", b.input(1, 8, size, size), b.weight(8, 8, 1, 1))
        b.op(op, conv, *[2.0] * (op == "Mul"))
        return sample_of(b.graph(), [[0], [1]])

    rules = rules_from(
        table_of(lambda s: 1.3, [conv_then(op, n) for op in ("Mul", "Tanh") for n in range(4, 10)])
    )
    assert sorted(rule.rewrite for rule in rules) == ["fold", "fuse"]
    assert not list(overlaps(rules))


def test_a_rule_s_note_tells_what_its_gpu_baseline_had():
    def label(size):
        made = label_of(op_by_op(conv_relu("f16", (1, 8, size, size), (8, 8, 3, 3))), 1.3)
        fused, conv = (KernelInfo("", {"tensor_cores": uses}) for uses in (int(size > 5), 1))
        return replace(made, fused_kernel=fused, unfused_kernels=(conv,), versions={"baseline": "no cuDNN"})

    labels = list(map(label, range(4, 12)))
    [rule] = rules_from(label_table(labels, {each.sample.key: ORIGINS for each in labels}))
    assert "In 2 of its 8 labels, only the unfused" in rule.evidence.note and "cuDNN" in rule.evidence.note


def test_chances_are_calibrated_although_mistakes_are_weighted():
    table = table_of(lambda s: 1.05 if int(s.key, 16) % 4 else 0.5)
    margins = train(table, 0).margins(table)
    assert calibrated(table, 0)(margins).mean() == pytest.approx(0.75, abs=0.08)
    assert (margins > 0).mean() < 0.75


class TestRulesStayPut:
    samples = tuple(chain(round(1.25**power)) for power in range(7, 44))

    def table(self, least_bytes):
        return table_of(lambda s: 1.5 if features_of(s)["bytes_saved"] >= least_bytes else 0.9, self.samples)

    def changes(self, rules, earlier, table):
        candidates, unsupported = with_changes(discovery(rules).candidates, earlier, table)
        return [(c.change, c.replaces) for c in candidates], unsupported

    def test_a_threshold_stays_while_the_labels_support_it(self):
        [first], table = rules_from(self.table(65536)), self.table(32768)
        assert rules_from(table)[0].id != first.id
        [again] = rules_from(table, earlier=[first])
        assert (again.id, again.name) == (first.id, first.name)
        assert self.changes([again], [first], table) == ([("kept", ())], ())

    def test_a_threshold_moves_once_it_does_harm(self):
        [first], table = rules_from(self.table(16384)), self.table(131072)
        [moved] = rules_from(table, earlier=[first])
        assert [matches(moved, chain(rows)) for rows in (128, 512)] == [False, True]
        assert self.changes([moved], [first], table)[0] == [("changed", (first,))]

    def test_a_rule_that_now_loses_is_named(self):
        [first], table = rules_from(self.table(0)), self.table(2**40)
        assert not rules_from(table, earlier=[first])
        other = replace(first, guard=(), rewrite="keep")
        assert self.changes([other], [first], table) == ([("new", ())], (first,))


def test_one_op_that_loses_is_left_out_of_a_rule_for_its_class():
    ops = ("Neg", "Abs", "Relu", "Sqrt", "Exp", "Tanh", "Erf", "Sigmoid", "Log")
    samples = [lone(op, size) for op in ops for size in (2**power for power in range(1, 15))]
    rules = rules_from(table_of(lambda s: 0.7 if s.group.nodes[0].op == "Exp" else 1.5, samples))
    taken = {op for op in (*ops, "Floor", "Mish") if any(matches(rule, lone(op, 100)) for rule in rules)}
    assert len(rules) == 2 and taken == {*ops, "Floor", "Mish"} - {"Exp"}


def test_a_rule_from_two_devices_names_both_and_loses_on_neither(tmp_path):
    other, store = DeviceInfo("cpu", "Other CPU", "other"), LabelStore()
    sizes = range(16, 400, 32)
    for sample in (*map(chain, sizes), *(lone("Exp", size) for size in sizes)):
        labels = [label_of(sample, 3.0), label_of(sample, 0.95 if sample.is_single_op else 1.2, other)]
        store.merge(labels, {sample.key: ORIGINS})
    export_labels(store, tmp_path / "both.parquet")
    source = read_source(tmp_path / "both.parquet")
    [rule] = starter_rules(source.table(), source)
    assert (rule.name, rule.evidence.labels) == ("pointwise_into_pointwise", 2 * len(sizes))
    assert rule.evidence.device == f"{DEVICE} and {other}"


def test_a_dense_conv_is_offered_with_epilogues():
    def conv(extent):
        b = Builder()
        b.op("Conv", b.input(1, 8, 16, 16), b.weight(8, 8, extent, extent))
        return Mined(op_by_op(b.group()), ORIGINS)

    offered = list(with_epilogues([conv(1), conv(3)]))
    last_ops = [mined.sample.group.nodes[-1].op for mined in offered]
    assert sorted(last_ops) == sorted(["Sigmoid", "Concat", "Transpose", "Split", "Pad", "Gelu"] * 2)
    assert all(features_of(mined.sample)["constant_weights"] for mined in offered)
    assert {(o.architecture, o.own_shapes) for mined in offered for o in mined.origins} == {
        ("made_up", False)
    }
