"""From a discovery, through review and export, to `torch.compile`."""

import pytest

import fusemine
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from opgraph.fusion.sample import sample_of
from tests.fusemine.running import error_of, run, run_json
from tests.graphs import Builder

pytestmark = pytest.mark.slow

TARGET = "inductor_cpu"


@pytest.fixture
def program(torch, tmp_path):
    class Rotated(torch.nn.Module):
        def forward(self, x, angles):
            return x * angles.cos() + x.flip(0) * angles.sin().erf()

    exported = torch.export.export(Rotated(), (torch.randn(64, 32, 64), torch.randn(32, 64)))
    torch.export.save(exported, path := tmp_path / "rotated.pt2")
    return path


def broadcast(op):
    b = Builder()
    b.op("Mul", b.op(op, b.input(1, 256)), b.input(64, 256))
    return sample_of(b.graph(), [[0], [1]])


def test_labels_are_verified_and_only_of_sides_that_differ(torch, tmp_path, monkeypatch):
    from inductor_backend import lowering

    device, store = open_device(TARGET, 1, 0, tmp_path), LabelStore()
    assert device.info.fingerprint != open_device("cpu", 1, 0, tmp_path).info.fingerprint
    monkeypatch.setitem(lowering._ON_TENSORS, "Sin", "cos")
    samples = list(map(broadcast, ("Cos", "Exp", "Softsign", "Sin")))
    counts = profile(samples, device, store)
    assert (counts.measured, counts.unsupported, counts.failures) == (1, 2, 1)
    [label], [failure] = store.labels(device.info), store.failures(device.info)
    assert (label.sample, failure.sample, failure.kind) == (samples[0], samples[3], "mismatch")
    assert label.unfused_peak_bytes - label.fused_peak_bytes == 4 * 256
    assert profile(samples[:1], device, store).reused == 1


def test_a_discovery_gives_rules_that_pass_the_gates_and_change_the_kernels(program, tmp_path):
    found = run_json(tmp_path, "discover", program, "--target", TARGET, "--budget", 0)
    assert found["target"] == TARGET and found["candidates"]
    (tmp_path / ".fusemine" / "workspace.json").write_text(
        '{"format": 1, "regression_models": ["../rotated.pt2"]}'
    )
    pages = {i: " ".join(run(tmp_path, "rules", "show", i).stdout.split()) for i in found["changes"]["new"]}
    assert all("By default Inductor inlines" in page for page in pages.values())
    [rule_id, *_] = (i for i, page in pages.items() if "of 1 mined model: Inductor inlines" in page)
    assert "no rule for Inductor is approved" in error_of(tmp_path, "export", "--format", "inductor")
    assert run(tmp_path, "rules", "approve", rule_id).returncode == 0
    assert run_json(tmp_path, "export", "--format", "inductor", "-o", "rules.py")["rules"] == 1
    retimed = run(tmp_path, "rules", "check", "--measure", "--target", TARGET, "--budget", 60)
    assert retimed.returncode == 0 and " win" in retimed.stdout
    timed = run_json(tmp_path, "bench", program, "--compiler", "inductor", "--no-starter", "--seconds", 0)
    assert timed["fused_kernels"] > timed["baseline_kernels"] == 1 and timed["fused_error"] < 1e-6


def test_a_module_is_mined_without_its_weights(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.RMSNorm(256))
    weights = model[0].weight.detach().clone()
    found = fusemine.discover(
        model, example_inputs=torch.randn(512, 256), target=TARGET, budget_s=0, workspace=tmp_path
    )
    [kept] = tmp_path.rglob("Sequential.pt2")
    assert found.coverage == 1 and kept.stat().st_size < 20_000 and torch.equal(weights, model[0].weight)


def test_evaluate_compares_whole_programs_and_skips_what_it_cannot_read(program, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(program.read_bytes()[:100])
    result = run_json(tmp_path, "evaluate", program, "cut.pt2", "--target", TARGET, "--budget", 0)
    assert set(result["kernels"]["models"]["rotated"]) == {"rules", "hand-written", "control"}
    assert result["trained_on"] == [] and "cut.pt2: it is cut short" in result["skipped"][0]


def test_wrong_results_under_the_rules_are_an_error(torch):
    from fusemine.cli.inductor import require_right
    from hostutil.errors import FusemineError
    from inductor_backend.compare import Comparison
    from inductor_backend.compiled_model import error_of as error
    from inductor_backend.workload import Built

    def with_error(got):
        wanted = torch.tensor([1.0, -torch.inf, 100.0])
        sides = {"default": wanted * (1 + 2e-7), "rules": torch.tensor(got)}
        return {
            "m": Comparison(
                {k: Built(1, [0.5, error(x, wanted)], 1.2e-7, {}, True) for k, x in sides.items()}, []
            )
        }

    require_right(with_error([1.00001, -torch.inf, 100.0]))
    for got in ([1.2, -torch.inf, 100.0], [torch.nan, -torch.inf, 100.0]):
        with pytest.raises(FusemineError, match="do not use these rules on m"):
            require_right(with_error(got))


def test_without_a_gpu_inductor_cuda_says_so(torch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert "inductor_cuda needs a GPU" in error_of(tmp_path, "profile", "--target", "inductor_cuda")
