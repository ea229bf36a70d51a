"""How long `fusemine apply` takes on models of 1,000 nodes or more, with a cold cache. The target is 20 s.

python benchmarks/apply_time.py [OPTIONS OF APPLY, such as --fuse-all]

The model is several of the zoo's side by side, with seeded weights, so that few of its groups are equal.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from fusemine.workspace import shipped
from gpu_profiler.backends.registry import open_device
from ort_backend.bench.bench import with_weights

MODELS = ("swin", "gpt2", "whisper_encoder", "unet_block", "lstm", "adamw", "dlrm")
OPSET = 18


def joined_model() -> onnx.ModelProto:
    joined = onnx.ModelProto(ir_version=10, opset_import=[onnx.helper.make_opsetid("", OPSET)])
    for name in MODELS:
        model = onnx.load(shipped.ZOO / f"{name}.onnx", load_external_data=False)
        joined.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{name}/"))
    return joined


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(open_device("cpu", 1, 0, folder).info.name)
        model = joined_model()
        onnx.save(model, folder / "weightless.onnx")
        source, _ = with_weights(folder / "weightless.onnx", folder, seed=0)
        command = ["apply", source, "-o", folder / "fast.onnx", "--workspace", folder / "cold", "--json"]
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "fusemine", *command, *sys.argv[1:]], stdout=subprocess.PIPE, check=True
        )
        took_s, result = time.monotonic() - started, json.loads(done.stdout)
        kernels = len(onnx.load(result["model"]).functions)
        print(
            f"{len(model.graph.node):,} nodes and {source.stat().st_size / 1e6:.0f} MB, "
            f"{result['groups']} groups, {kernels} kernels: {took_s:.1f} s"
        )


if __name__ == "__main__":
    main()
