"""No verdict here is close: a kernel that must lose is made hundreds of times slower than its ops."""

import shutil

import onnx
import pytest

import fusemine
from fusemine.workspace.workspace import Workspace
from gpu_profiler.labels.store import LabelStore
from ort_backend.emit.emit_model import emit_model
from ort_backend.measure import measure_result
from ort_backend.portable.make_portable import make_portable
from rule_export.language.parser import parse_rules
from tests.fusemine.running import run, run_json
from tests.ort_backend.applied import assert_same_answers, convolutions, fuse_all, model_of, normal, saved
from tests.ort_backend.check.test_models import sabotage

RULE = "rule chains for cpu { pattern pointwise -> pointwise rewrite fuse }"
DAWDLE = "for (volatile int n = 0; n < 300000; n++)"
CHAIN = " ".join(f"c{at + 1} = {('Neg', 'Abs')[at % 2]}(c{at})" for at in range(30))


@pytest.fixture(autouse=True)
def briefly(monkeypatch, comparing_in_this_process):
    for name in ("_GROUPS_S", "_ONE_THREAD_S", "_THREADS_S"):
        monkeypatch.setattr(measure_result, name, 0.1)
    monkeypatch.setattr("ort_backend.measure.workloads._MOST_ELEMENTS", 10_000)


def two_groups(folder):
    text = f"g (float[n] c0, float[n] x) => (float[n] c30, float[n] y) {{ {CHAIN} s = Sin(x) y = Neg(s) }}"
    return saved(model_of(text), folder / "two.onnx")


def one_group(folder):
    return saved(model_of("g (float[9] x) => (float[9] y) { s = Sin(x) y = Neg(s) }"), folder / "one.onnx")


def timed(path, **options):
    options.setdefault("workspace", path.parent / "none")
    return fusemine.apply(path, path.with_name("fast.onnx"), rules=parse_rules(RULE), **options)


@pytest.mark.parametrize("where", ["sizes[0] < 16", "sizes[0] % 2", "sizes[0] > 1000"])
def test_a_group_that_loses_only_at_sizes_that_nobody_named_goes_alone(tmp_path, monkeypatch, where):
    sabotage(monkeypatch, "Sin", f"if ({where}) {DAWDLE}")
    applied = timed(path := two_groups(tmp_path))
    [dropped] = applied.dropped
    assert dropped.group == "Sin Neg at y" and dropped.speedup < 0.5
    assert eval(where, {"sizes": [dropped.sizes["n"]]})
    assert applied.groups == 1 and applied.speedup > 1 and applied.device
    assert len({timing.sizes["n"] for timing in applied.timings}) >= 4
    assert_same_answers(path, applied, {"c0": normal(7), "x": normal(7, seed=1)})
    assert not applied.labels and not (tmp_path / "none").exists()


def test_groups_are_timed_in_a_loop_and_in_each_branch(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", DAWDLE)
    text = f"""g (float[64] x, bool quick) => (float[64] y) <int64 trips = {{4}}> {{
        z = Loop(trips, "", x) <body = each (int64 i, bool c, float[64] c0) => (bool d, float[64] c30) {{
            d = Identity(c) {CHAIN}
        }}>
        y = If(quick) <then_branch = a () => (float[64] t) {{ t = Identity(z) }},
                       else_branch = b () => (float[64] e) {{ s = Sin(z) e = Neg(s) }}>
    }}"""
    applied = timed(saved(model_of(text), tmp_path / "bodies.onnx"))
    assert [(each.group, each.sizes) for each in applied.dropped] == [("Sin Neg at e", {"quick": 0})]
    assert applied.groups == 1 and applied.speedup > 1


def test_the_whole_model_catches_a_loss_that_the_profile_missed(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", DAWDLE)
    monkeypatch.setattr(measure_result, "losers", lambda shares: {})
    applied = timed(two_groups(tmp_path))
    assert [(each.group, each.reason) for each in applied.dropped] == [
        ("Sin Neg at y", "the model was slower with it")
    ]
    assert applied.groups == 1 and not any(timing.is_loss for timing in applied.timings)


def test_where_nothing_gains_the_original_is_written(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", DAWDLE)
    applied = timed(path := one_group(tmp_path))
    assert (applied.groups, applied.library, applied.speedup, applied.timings) == (0, None, 1, ())
    assert len(applied.dropped) == 1 and not applied.model.with_suffix(".so").exists()
    assert [node.op_type for node in onnx.load(applied.model).graph.node] == ["Sin", "Neg"]
    assert_same_answers(path, applied, {"x": normal(9)})


def test_a_kernel_that_fails_only_at_a_timed_size_is_not_shipped(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", "if (sizes[0] > 1000) return 1")
    applied = timed(two_groups(tmp_path))
    assert not applied.groups and "could not be timed" in applied.dropped[0].reason


def test_fusing_all_reports_a_loss_and_keeps_it_and_no_measure_reports_nothing(tmp_path, monkeypatch):
    sabotage(monkeypatch, "Sin", DAWDLE)
    forced, untimed = fuse_all(one_group(tmp_path), measure=True), timed(one_group(tmp_path), measure=False)
    assert (forced.groups, forced.dropped) == (1, ()) and forced.speedup < 0.5
    assert (untimed.groups, untimed.dropped, untimed.speedup, untimed.timings) == (1, (), None, ())


@pytest.mark.slow
def test_a_portable_result_is_timed_as_it_is_written(tmp_path, monkeypatch):
    assert fuse_all(saved(convolutions(), tmp_path / "blocked.onnx"), measure=True, portable=True).timings
    assert timed(two_groups(tmp_path), portable=True).speedup > 1

    def slowed(optimised, emitted, comparison, compiler, cache_dir, checker):
        sabotage(monkeypatch, "Sin", DAWDLE)
        emitted = emit_model(optimised, emitted.rewrites, compiler, cache_dir)
        return make_portable(optimised, emitted, comparison, compiler, cache_dir, checker)

    monkeypatch.setattr("fusemine.api.apply.make_portable", slowed)
    monkeypatch.setattr(measure_result, "losers", lambda shares: {})
    applied = timed(two_groups(tmp_path), portable=True)
    assert (applied.groups, applied.library, len(applied.dropped)) == (0, None, 2)


@pytest.mark.slow
def test_the_next_discovery_learns_from_what_apply_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("fusemine.api.label_groups._BUDGET_S", 600)
    body = "a = Neg(x) b = Abs(a) c = Exp(b) d = Add(c, x) e = Relu(d) y = Mul(e, x)"
    path = saved(model_of(f"g (float[n] x) => (float[n] y) {{ {body} }}"), tmp_path / "mine.onnx")
    (workspace := Workspace.at(tmp_path / "work")).create()
    assert not timed(path, workspace=workspace.root, measure=False).labels and not workspace.labels.exists()
    applied = timed(path, workspace=workspace.root)
    with LabelStore(workspace.labels) as store:
        [(device, count)] = store.devices().items()
        labels, origins = store.labels(device), store.origins()
    assert count == applied.labels >= 20 and device.name == applied.device
    assert {origin.model for label in labels for origin in origins[label.sample.key]} == {"mine"}
    assert len({label.sample.group.types["x0"].shape for label in labels}) >= 4
    other = saved(convolutions(), tmp_path / "other.onnx")
    found = fusemine.discover(other, target="cpu", budget_s=0, workspace=workspace.root)
    assert (found.samples, found.device) == (count, str(device))


@pytest.mark.slow
def test_the_command_reports_its_timings_in_words_and_as_json(tmp_path):
    words = "apply", two_groups(tmp_path), "-o", "fast.onnx", "--fuse-all"
    result = run_json(tmp_path, *words, "--dim", "n=77")
    assert result["speedup"] > 0 and result["dropped"] == []
    assert {"n": 77} in [timing["sizes"] for timing in result["timings"]]
    assert "Speedup on one thread, as the geometric mean" in run(tmp_path, *words).stdout
    assert sorted(file.name for file in tmp_path.iterdir()) == ["fast.onnx", "fast.so", "two.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize("external", [False, True])
def test_no_measure_gives_the_same_bytes_from_any_folder_and_cache(tmp_path, external):
    text = """g (float[n,16,h,8] x) => (float[n,32,h,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = Sigmoid(a) c = Mul(a, b) m = MatMul(c, v) d = Sin(m) y = Softmax(d)
    }"""
    here, there = tmp_path / "here", tmp_path / "over there"
    here.mkdir()
    model = model_of(text, w=normal(32, 16, 3, 3) / 12, v=normal(8, 8))
    saved(model, here / "m.onnx", save_as_external_data=external, location="weights")
    shutil.copytree(here, there)
    Workspace.at(here / ".fusemine").create()
    written = set()
    for seed, (folder, name) in enumerate([(here, "m.onnx"), (here, "m.onnx"), (there, there / "m.onnx")]):
        variables = {"PYTHONHASHSEED": str(seed), "TMPDIR": str(folder)}
        (output := folder / str(seed)).mkdir()
        result = run_json(folder, "apply", name, "-o", output / "fast.onnx", "--no-measure", **variables)
        assert result["library"] and (output / "fast.onnx.data").exists() == external
        written.add(tuple(file.read_bytes() for file in sorted(output.iterdir())))
    assert len(written) == 1
