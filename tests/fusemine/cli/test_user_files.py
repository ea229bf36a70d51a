"""Models as users have them, through the commands. They run in this process, since they are many."""

import os
import signal
import sys

import onnx
import pytest

from fusemine.__main__ import main
from tests.ort_backend.applied import model_of, normal, saved

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(name, path, *words):
        extra = {
            "apply": ["-o", tmp_path / "größer 快.onnx", "--fuse-all", "--no-measure"],
            "bench": ["--seconds", 0, "--fuse-all"],
            "explain": ["--fuse-all"],
            "time": ["--target", "cpu"],
            "kernel": ["--target", "cpu"],
        }
        words = (name, path, *extra.get(name, ()), *words, "--workspace", tmp_path / "work späce")
        monkeypatch.setattr(sys, "argv", ["fusemine", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    on_termination = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_termination)


def chain(kind="float", opset=18, before="a = Abs(x)", rows=8):
    return model_of(
        f"g ({kind}[{rows},64] x) => ({kind}[{rows},64] y) {{ {before} b = Sin(a) y = Neg(b) }}",
        f'["" : {opset}, "mine" : 1]',
    )


def weighted(path):
    path.parent.mkdir(parents=True)
    model = model_of("g (float[8,64] x) => (float[8,64] y) { a = Sub(x, w) y = Sin(a) }", w=normal(8, 64))
    onnx.save(model, path, format="protobuf", save_as_external_data=True, location="gewichte ü.bin")
    return path


def cached(folder):
    """As Hugging Face's cache has it."""
    blobs, snapshot = weighted(folder / "blobs" / "m.onnx").parent, folder / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for at, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(os.path.relpath(file.rename(blobs / str(at)), snapshot))
    return snapshot / "m.onnx"


WORKING = {
    "spaces, non-ASCII and capitals": (
        lambda at: weighted(at / "mes modèles" / "模型 1.ONNX"),
        "bench time kernel",
    ),
    "a model cache": (cached, "bench"),
    "opset 9": (lambda at: saved(chain(opset=9), at / "m.onnx"), "time"),
    "float16": (lambda at: saved(chain("float16"), at / "m.onnx"), "time"),
    "a name that is not UTF-8": (
        lambda at: saved(chain(), at / "m.onnx").rename(at / os.fsdecode(b"\xe8.onnx")),
        "",
    ),
}


@pytest.mark.parametrize(("make", "others"), WORKING.values(), ids=WORKING)
def test_every_command_takes_it(tmp_path, command, make, others):
    path = make(tmp_path)
    signs = {"mine": "in 1 model", "explain": "Fused: 1 group", "apply": "Fused 1 group"}
    for name in (*signs, *others.split()):
        status, said = command(name, path)
        assert status == 0 and signs.get(name, "") in said, said


UNLOADABLE = {
    "a custom op": (chain(before="c = mine.Op(x) a = Abs(x) d = Sin(c)"), "custom ops"),
    "bfloat16": (chain("bfloat16", 22), "export as float32"),
    "the newest opset": (chain(opset=onnx.defs.onnx_opset_version() + 1), "earlier opset"),
}


@pytest.mark.parametrize(("model", "advice"), UNLOADABLE.values(), ids=UNLOADABLE)
def test_what_onnx_runtime_cannot_load_is_still_mined_and_explained(tmp_path, command, model, advice):
    path = saved(model, tmp_path / "m.onnx")
    assert [command(name, path)[0] for name in ("mine", "kernel", "time")] == [0, 0, 0]
    status, said = command("explain", path)
    assert status == 0 and "as written" in said
    for name in ("apply", "bench"):
        status, said = command(name, path)
        assert status == 1 and str(path) in said and advice in said, said


def test_absent_weights_stop_only_apply(tmp_path, command):
    path = weighted(tmp_path / "clone" / "m.onnx")
    path.with_name("gewichte ü.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert [command(name, path)[0] for name in ("mine", "explain", "bench")] == [0, 0, 0]
    status, said = command("apply", path)
    assert status == 1 and "git lfs pull" in said


@pytest.mark.parametrize(("rows", "words"), [(2**36, ()), ("N", ("--dim", f"N={2**36}"))])
def test_a_huge_input_is_studied_and_never_made(tmp_path, command, rows, words):
    path = saved(chain(rows=rows), tmp_path / "m.onnx")
    assert [command(name, path, *words)[0] for name in ("mine", "explain", "kernel")] == [0, 0, 0]
    for name in ("apply", "bench", "time"):
        status, said = command(name, path, *words)
        assert status == 1 and str(path) in said and "take" in said, said
