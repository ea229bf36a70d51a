from dataclasses import dataclass, replace

import pytest

from discovery.gates.device_timer import effect_of
from discovery.gates.score_rule import scored, with_guard
from discovery.mining.mine import mine
from fusemine.approval import run_gates
from fusemine.workspace import shipped
from fusemine.workspace.mined_models import record_models
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cpu.device import CpuDevice
from gpu_profiler.labels.label import DeviceInfo, Failure, KernelInfo, Label, Timing
from gpu_profiler.labels.parquet import export_labels
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from rule_export.language.printer import format_rules
from tests.discovery.gates.small import gate_on_a_small_model, rule
from tests.discovery.made_up import label_of
from tests.fusemine.running import write_graph

EDGE = "pointwise -> pointwise"
GOOD = rule("good", EDGE, "recompute <= 1")
BAD = rule("bad", EDGE, "recompute >= 8")
GPU = DeviceInfo("cuda", "Made-up GPU", "gpu123")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def workspace(tmp_path, cache, monkeypatch):
    """Without the shipped labels and rules, and with one kernel cache for all tests."""
    monkeypatch.setattr(shipped, "LABELS", tmp_path)
    monkeypatch.setattr(shipped, "RULES", tmp_path)
    made = Workspace.at(tmp_path / "w")
    gate_on_a_small_model(made)
    (made.root / "cache").symlink_to(cache)
    return made


def gate(workspace, *rules, library=(), replaces=None):
    """For each rule, its regression result and its coverage result."""
    results = run_gates.run_gates(workspace, rules, library, replaces or {}, pytest.fail)
    return [results[each.id] for each in rules]


def verdicts(results):
    return [tuple(result.passed for result in each) for each in results]


def add_gpu_labels(workspace, times_us):
    """Made up: `times_us` has the fused time by a merge's first op, against 10 us unfused."""
    mining = mine([workspace.root / "small.onnxtxt"], target="cuda")
    samples = {m.sample.group.nodes[0].op: m for m in mining.merges if len(m.sample.group.nodes) == 2}
    with LabelStore(workspace.labels) as store:
        for op, fused_us in times_us.items():
            kernels = {"fused_kernel": KernelInfo("f"), "unfused_kernels": (KernelInfo("a"), KernelInfo("b"))}
            sample = samples[op].sample
            store.add(Label((fused_us,) * 5, (10.0,) * 5, sample=sample, device=GPU, versions={}, **kernels))
            store.add_origins({sample.key: samples[op].origins})
    return {op: mined.sample for op, mined in samples.items()}


def mine_a_lookup(workspace, tmp_path):
    """Fused into the gather, the exponential runs 32 times over, whatever the schedule."""
    signature = "(float[4,256] table, int64[128] ids) => (float[128,256] rows)"
    body = "raised = Exp(table)\nrows = Gather(raised, ids)"
    record_models(workspace, [write_graph(tmp_path / "lookup.onnxtxt", signature, body)], {})


@pytest.mark.slow
def test_a_good_rule_passes_beside_one_that_recomputes_an_exponential(workspace, tmp_path):
    mine_a_lookup(workspace, tmp_path)
    good, bad = gate(workspace, GOOD, rule("bad", "pointwise -> gather"))
    assert [result.passed for result in good] == [True, True]
    assert "verified and timed on" in good[0].reason
    assert bad[0].passed is False
    assert "slower" in bad[0].reason
    assert "Exp Gather of shape [128, 256]" in bad[0].reason


def test_a_rule_that_the_library_covers_adds_nothing(workspace):
    narrow = rule("narrow", EDGE, "recompute <= 1 and bytes_saved >= 64 KiB", priority=90)
    [(regression, coverage)] = gate(workspace, narrow, library=[GOOD])
    assert (regression.passed, coverage.passed) == (True, False)
    assert f"adds nothing: all that it matches is decided already, by good ({GOOD.id})" in coverage.reason


@dataclass(frozen=True)
class _Miscompiling(CpuDevice):
    """Its kernels for several ops subtract where they should add."""

    def kernel(self, group):
        if len(group.nodes) > 1:
            nodes = [replace(node, op="Sub") if node.op == "Add" else node for node in group.nodes]
            group = group.with_shapes([group.types[x].shape for x in group.inputs], nodes)
        return super().kernel(group)


@pytest.mark.slow
def test_wrong_results_fail_the_rule_that_meets_them(workspace, monkeypatch):
    device = run_gates.open_device("cpu", 1, 0, workspace.root / "cache")
    faulty = _Miscompiling(device.info, {**device.versions, "compiler": "faulty"}, device.cache)
    monkeypatch.setattr(run_gates, "open_device", lambda *_: faulty)
    (regression, _), other = gate(workspace, GOOD, rule("silu", "Mul(x, Sigmoid(x))"))
    assert regression.passed is False
    assert "wrong results on Add Abs of shape [64, 512] in small" in regression.reason
    assert verdicts([other]) == [(True, True)]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_rules_that_repeat_each_other_one_enters_whatever_their_order(workspace, order):
    narrow = rule("narrow", EDGE, "recompute <= 1 and bytes_saved >= 64 KiB", priority=90)
    assert verdicts(gate(workspace, *[narrow, GOOD][::order]))[::order] == [(True, False), (True, True)]


@pytest.mark.slow
def test_a_veto_of_a_harmful_merge_passes(workspace, tmp_path):
    mine_a_lookup(workspace, tmp_path)
    veto = rule("veto", "pointwise -> gather", rewrite="keep")
    [results] = gate(workspace, veto, library=[GOOD, rule("wide", "pointwise -> gather")])
    assert verdicts([results]) == [(True, True)]
    assert "1 distinct match" in results[0].reason


def test_a_veto_must_stop_something(workspace):
    wide = rule("wide", EDGE)
    add_gpu_labels(workspace, {"Add": 5.0, "Exp": 30.0})
    helpful, idle = rule("helpful", EDGE, "recompute >= 8", "keep"), rule("idle", "Tanh(x)", "", "keep")
    assert verdicts(gate(workspace, *cuda(helpful, idle), library=cuda(wide))) == [
        (True, True),
        (True, False),
    ]


@pytest.mark.slow
def test_a_rule_may_match_only_a_mined_model_or_only_over_the_starter_rules(workspace, tmp_path):
    body = "a = Add(x, y)\nb = Abs(a)\nc = Neg(b)\nd = Max(c, y)"
    own = write_graph(tmp_path / "own.onnxtxt", "(float[N,512] x, float[N,512] y) => (float[N,512] d)", body)
    long = rule("long", EDGE, "ops >= 4")
    assert verdicts(gate(workspace, long)) == [(True, False)]
    record_models(workspace, [own], {"N": 64})
    (tmp_path / "cpu.rules").write_text(
        f"rule pairs for cpu {{ pattern {EDGE} guard ops == 2 rewrite fuse }}"
    )
    [(regression, coverage)] = gate(workspace, long)
    assert (regression.passed, coverage.passed) == (True, True)
    assert "over the starter rules" in regression.reason


def test_without_a_compiler_the_gate_does_not_run_and_says_what_to_do(workspace, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    [(result,)] = gate(workspace, GOOD)
    assert result.passed is None
    assert "set CC" in result.reason


def timing(*speedups):
    return Timing((10.0,) * len(speedups), tuple(10 * speedup for speedup in speedups))


@pytest.mark.parametrize(
    ("timings", "is_loss"),
    [
        ([timing(0.5), timing(1.0), timing(0.5)], False),
        ([timing(0.9), timing(0.5, 0.9, 1.5), timing(0.5, 0.9, 1.5)], False),
        ([timing(0.98)] * 3, False),
        ([timing(0.2, 0.5, 3.0)], True),
        ([timing(0.5), timing(0.2, 0.5, 3.0), timing(0.6)], True),
    ],
)
def test_a_loss_counts_only_if_it_repeats_beyond_noise(timings, is_loss):
    assert (effect_of(timings).saved_us < 0) == is_loss


def cuda(*rules):
    return [replace(each, target="cuda") for each in rules]


def test_cuda_rules_go_by_a_gpus_labels_and_say_what_was_not_checked(workspace, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    [(waiting,)] = gate(workspace, *cuda(GOOD))
    assert waiting.passed is None
    assert "labels import" in waiting.reason
    add_gpu_labels(workspace, {"Add": 5.0, "Exp": 30.0})
    good, bad = gate(workspace, *cuda(GOOD, BAD))
    assert verdicts([good]) == [(True, True)]
    assert "Made-up GPU" in good[0].reason
    assert "nothing ran here" in good[0].reason
    assert "unchecked" in good[0].reason
    assert bad[0].passed is False
    assert "small gets" in bad[0].reason


def test_a_rule_that_gains_alone_may_not_undo_what_the_starter_rules_gain(workspace, tmp_path):
    add_gpu_labels(workspace, {"Add": 1.0, "Exp": 15.0})
    good, wide = cuda(GOOD, rule("wide", EDGE))
    assert verdicts(gate(workspace, wide)) == [(True, True)]
    (tmp_path / "cuda.rules").write_text(format_rules([good]))
    [(regression, _)] = gate(workspace, wide)
    assert "slower than under the starter rules" in regression.reason
    assert verdicts(gate(workspace, good)) == [(True, True)]


def test_a_mismatch_on_the_gpu_fails_a_cuda_rule(workspace):
    samples = add_gpu_labels(workspace, {"Exp": 5.0})
    with LabelStore(workspace.labels) as store:
        store.add_failure(Failure(samples["Add"], GPU, "mismatch", "off by 3", {}, ""))
    [(regression, _)] = gate(workspace, *cuda(rule("adds", "Abs(Add(x, y))")))
    assert regression.passed is False
    assert "off by 3" in regression.reason


def test_a_few_labels_leave_the_shipped_ones_in_use_and_their_mismatches_count(workspace, tmp_path):
    samples, other = add_gpu_labels(workspace, {"Exp": 5.0}), DeviceInfo("cuda", "Shipped GPU", "gpu456")
    with LabelStore(workspace.labels) as store, LabelStore() as came_with:
        store.add_failure(Failure(samples["Add"], GPU, "mismatch", "off by 3", {}, ""))
        came_with.merge([label_of(samples["Exp"], 1.5, other)], store.origins())
        export_labels(came_with, tmp_path / "cuda.parquet")
    labelled = run_gates.labels_for(workspace, "cuda")
    assert (labelled.device, [failure.message for failure in labelled.failures]) == (other, ["off by 3"])


def test_a_veto_may_not_shadow_a_better_rule(workspace):
    add_gpu_labels(workspace, {"Add": 5.0})
    adds, veto = cuda(rule("adds", "Abs(Add(x, y))"), rule("veto", "Add(x, y)", rewrite="keep"))
    [(_, coverage)] = gate(workspace, veto, library=[adds])
    assert coverage.passed is False
    assert f"shadows adds ({adds.id}), which is better" in coverage.reason


def test_a_wider_rule_that_only_adds_losses_shadows_the_better_one(workspace):
    sample = add_gpu_labels(workspace, {"Add": 5.0, "Exp": 30.0})["Exp"]
    with LabelStore(workspace.labels) as store:
        label = store.label(GPU, sample.key)
        for rows in (16, 32):
            shapes = [
                [rows if d == 64 else d for d in sample.group.types[x].shape] for x in sample.group.inputs
            ]
            store.add(replace(label, sample=replace(sample, group=sample.group.with_shapes(shapes))))
    good, wide = cuda(GOOD, rule("wide", EDGE))
    [(_, coverage)] = gate(workspace, wide, replaces={wide.id: {good}})
    assert coverage.passed is False
    assert f"shadows good ({good.id}), which is better" in coverage.reason
    assert "3 of 3 labels lost" in coverage.reason


def test_an_edited_rule_is_scored_on_the_labels_that_it_now_matches(workspace):
    add_gpu_labels(workspace, {"Add": 5.0, "Exp": 20.0})
    labelled, [good] = run_gates.labels_for(workspace, "cuda"), cuda(GOOD)
    before = scored(good, labelled)
    after = scored(with_guard(before.rule, "None"), labelled)
    assert (before.support, before.precision, before.speedup, before.rule.evidence.gain_us) == (1, 1, 2, 5)
    assert (after.support, after.precision, after.worst_speedup, after.rule.evidence.labels) == (
        2,
        0.5,
        0.5,
        2,
    )
    assert after.rule.id != good.id


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ("byte_saved > 1", "did you mean 'bytes_saved'"),
        ("ops > 3 and ops < 2", "never hold"),
        ("ops > 2 } rule other for cpu { pattern any -> any rewrite fuse", "more than a guard"),
        ("ops > 2 priority 100", "twice"),
    ],
)
def test_a_bad_guard_is_refused(guard, cause):
    with pytest.raises(FusemineError, match=cause):
        with_guard(GOOD, guard)


def test_the_gates_take_a_share_of_many_mined_models_and_the_zoo_only_if_nothing_stands_in(tmp_path):
    workspace, warnings = Workspace.at(tmp_path / "workspace"), []
    own = [tmp_path / f"m{at:03}.onnx" for at in range(200)]
    for path in own:
        path.touch()
    record_models(workspace, [*own, shipped.ZOO / "lstm.onnx", shipped.ZOO / "deepfm.onnx"], {})
    names = [model.name for model in run_gates._models(workspace, "cpu", warnings.append)]
    assert names.count("lstm") == 1 and "bert" in names and names[-50:] == [path.stem for path in own[::4]]
    assert "50 of the 200 mined models" in warnings[0] and "deepfm" not in names
    (workspace.root / "workspace.json").write_text('{"format": 1, "regression_models": ["../m001.onnx"]}')
    names = [model.name for model in run_gates._models(workspace, "cpu", warnings.append)]
    assert names[0] == "m001" and "lstm" not in names and len(names) == 51
