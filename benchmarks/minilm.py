"""Xenova/all-MiniLM-L6-v2, applied once and run at three sizes, against stock ONNX Runtime.

python benchmarks/minilm.py [FOLDER]

FOLDER holds model.onnx and model_quantized.onnx. Without it they come from the Hugging Face hub
(`pip install huggingface_hub`). The rules are the starter rules, unless --rules names a file.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

import fusemine
from gpu_profiler.backends.registry import open_device
from gpu_profiler.measure.timer_lock import timer_lock
from ort_backend.bench.bench import Side
from ort_backend.bench.paired_timing import time_sides
from ort_backend.emit.replace_groups import without_fallbacks
from ort_backend.sessions import Feeds, run

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SIZES = ((1, 7), (1, 128), (8, 61))
WORD_IDS = (1000, 30000)


def fetch(name: str, folder: Path | None) -> Path:
    if folder:
        return folder / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, f"onnx/{name}"))


def tokens(batch: int, length: int) -> Feeds:
    """Later rows of the batch are padded more and more."""
    ids = np.random.default_rng(0).integers(*WORD_IDS, (batch, length))
    mask = (np.arange(length) < length - 5 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def agreement(got: np.ndarray, wanted: np.ndarray) -> str:
    cosines = (got * wanted).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(wanted, axis=-1)
    return f"largest error {np.abs(got - wanted).max():.1e}, least cosine {cosines.min():.5f}"


def measure(path: Path, folder: Path, arguments: argparse.Namespace) -> None:
    rules = fusemine.load_rules(arguments.rules) if arguments.rules else None
    applied = fusemine.apply(
        path, folder / "fast.onnx", rules=rules, fuse_all=arguments.fuse_all, workspace=folder
    )
    onnx.save(without_fallbacks(onnx.load(applied.model)), applied.model)
    print(f"{path.name}: {applied.groups} groups, {applied.nodes_before} nodes became {applied.nodes_after}")
    for size in SIZES:
        for threads in (1, 2):
            stock = Side(path, None, tokens(*size), threads)
            fused = Side(applied.model, applied.library, stock.feeds, threads)
            [got], [wanted] = (run(side.session(), side.feeds).values() for side in (fused, stock))
            with timer_lock("cpu"):
                timing = time_sides({"stock": stock.runner, "fused": fused.runner}, arguments.seconds)[
                    "fused"
                ]
            speedup = timing.speedup
            print(
                f"  {size[0]}x{size[1]}, threads {threads}: stock {timing.baseline_ms.value:.2f} ms, "
                f"{speedup.value:.3f}x ({speedup.low:.3f} to {speedup.high:.3f}), {agreement(got, wanted)}",
                flush=True,
            )
        # How far the runtime's own optimisations move the answer: the yardstick for a quantised model.
        [plain] = run(Side(path, None, stock.feeds, level="none").session(), stock.feeds).values()
        print(f"    stock against itself unoptimised: {agreement(plain, wanted)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--rules", type=Path)
    parser.add_argument("--fuse-all", action="store_true")
    parser.add_argument("--seconds", type=float, default=2, help="of rounds, for each size and thread count")
    arguments = parser.parse_args()
    for name in ("model.onnx", "model_quantized.onnx"):
        with tempfile.TemporaryDirectory() as folder:
            print(open_device("cpu", 1, 0, Path(folder)).info.name)
            measure(fetch(name, arguments.folder), Path(folder), arguments)


if __name__ == "__main__":
    main()
