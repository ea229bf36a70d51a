import subprocess

import onnx
import pytest

from fusemine import FusemineError
from fusemine.cli import kernel
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cuda.driver import has_gpu
from opgraph.onnx_io.exporter import to_onnx
from tests.fusemine.running import ABSENT_ON_GPU_HOSTS, run, run_json, write_graph
from tests.random_families import FAMILIES, random_family_group
from tests.random_graphs import random_feeds

without_gpu = pytest.mark.skipif(has_gpu(), reason="this host has a GPU")


@pytest.fixture
def silu(tmp_path):
    body = "t = Sigmoid(x)\ny = Mul(x, t)"
    return write_graph(tmp_path / "silu.onnxtxt", "(float[N, 64] x) => (float[N, 64] y)", body)


@pytest.mark.slow
def test_time_needs_few_libraries_and_leaves_no_workspace(tmp_path, silu):
    timed = run_json(tmp_path, "time", silu, "--target", "cpu", "--dim", "N=4", without=ABSENT_ON_GPU_HOSTS)
    assert timed["verdict"] in ("win", "tie", "loss")
    assert min(timed["fused_us"], timed["unfused_us"]) > 0
    assert list(tmp_path.iterdir()) == [silu]


@pytest.mark.slow
def test_one_op_is_timed_against_itself(tmp_path):
    graph = write_graph(tmp_path / "one.onnxtxt", "(float[4096] x) => (float[4096] y)", "y = Exp(x)")
    done = run(tmp_path, "time", graph, "--target", "cpu")
    assert "both sides run the same kernel" in done.stderr
    assert done.stdout.count("as 1 kernel") == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_of_any_family_is_timed_and_printed(tmp_path, family, capsys):
    group = random_family_group(family, seed=1)
    feeds = random_feeds(group, 0, {})
    onnx.save(to_onnx(group, {name: feeds[name] for name in group.constants}), graph := tmp_path / "g.onnx")
    timed = kernel.time(Workspace.at(tmp_path), graph, "cpu")
    edge_bytes = sum(group.types[name].nbytes for name in group.outputs)
    assert min(timed["fused_peak_bytes"], timed["unfused_peak_bytes"]) > edge_bytes
    assert ("ONNX Runtime op" in capsys.readouterr().out) == (family != "horizontal")
    assert "int fm_" in kernel.kernel(Workspace.at(tmp_path), graph, "cpu")["source"]


@without_gpu
def test_auto_says_what_it_picked_and_the_printed_c_compiles(tmp_path, silu):
    done = run(tmp_path, "kernel", silu, without=ABSENT_ON_GPU_HOSTS)
    assert "auto picked cpu" in done.stderr
    assert "default sizes N=" in done.stderr
    check = ["cc", "-fsyntax-only", "-march=native", "-x", "c", "-"]
    assert subprocess.run(check, input=done.stdout, text=True).returncode == 0


def test_a_cuda_kernel_needs_no_device_and_shows_its_resources(tmp_path, silu):
    listed = run_json(tmp_path, "kernel", silu, "--target", "cuda", without=ABSENT_ON_GPU_HOSTS)
    assert "__global__" in listed["source"]
    assert listed["resources"]["sm_90"]["registers"] > 0


@without_gpu
def test_measuring_on_an_absent_gpu_is_an_error(tmp_path, silu):
    with pytest.raises(FusemineError, match="CUDA"):
        kernel.time(Workspace.at(tmp_path), silu, "cuda")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("t = Hardmax(x)\ny = Relu(t)", "not one legal group: Hardmax"),
        ("y = Identity(x)", "needs no kernel"),
    ],
)
def test_a_graph_that_is_no_group_gets_the_reason(tmp_path, body, cause):
    graph = write_graph(tmp_path / "g.onnxtxt", "(float[8, 8] x) => (float[8, 8] y)", body)
    with pytest.raises(FusemineError, match=f"g.onnxtxt: .*{cause}"):
        kernel.kernel(Workspace.at(tmp_path), graph, "cpu")
