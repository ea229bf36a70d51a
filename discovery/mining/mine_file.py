"""Mining one graph: from its file, or on another machine from its bytes."""

from __future__ import annotations

import hashlib
import importlib.metadata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from discovery.mining.graph_samples import decided_extract, extract_of, optimised_extract
from gpu_profiler.backends.registry import compiler_backend
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder
from opgraph.onnx_io.importer import load
from opgraph.targets import TARGETS, Limits

_PACKAGES = ("opgraph", "featurize", "rule_export", "ort_backend", "discovery/mining")
_LIBRARIES = ("onnx", "onnx-ir", "numpy")


@dataclass(frozen=True)
class Setting:
    """With a model's content, all that its extract depends on."""

    dims: Mapping[str, int]
    target: str
    optimised: bool
    """Whether the graph to mine is the one that ONNX Runtime makes of the model."""
    limits: Limits = field(init=False)
    """The target's. The process that mines may not know a target that was registered at run time."""
    compiler_version: str = field(init=False)
    """`CompilerBackend.version`, or "" if the target's kernels are ours."""

    def __post_init__(self) -> None:
        compiler = compiler_backend(self.target)
        object.__setattr__(self, "compiler_version", compiler.version if compiler else "")
        object.__setattr__(self, "limits", TARGETS[self.target].limits)


@dataclass(frozen=True)
class MiningJob:
    suffix: str
    content: bytes
    setting: Setting
    version: str
    """The sender's `miner_version`."""


Remote = Callable[[MiningJob], bytes]
"""Runs `run_mining_job` on another machine, and waits for it. Several threads call it at once."""


def mine_file(path: Path, setting: Setting, cache_dir: Path | None) -> bytes:
    """The model's extract. Raises `FusemineError`. Optimising needs a `cache_dir`."""
    if setting.compiler_version and (compiler := compiler_backend(setting.target)):
        return decided_extract(*compiler.decisions(path, setting.dims), setting.dims).to_bytes()
    if not setting.optimised:
        return extract_of(load(path, setting.dims), setting.limits).to_bytes()
    from ort_backend.load.optimize_cache import optimised_graph

    assert cache_dir
    return optimised_extract(optimised_graph(path, setting.dims, cache_dir), setting.limits).to_bytes()


def run_mining_job(job: MiningJob) -> bytes:
    """What `mine_file` gives on the sender's machine. It refuses where that is not certain."""
    if job.version != miner_version(job.setting.optimised):
        raise FusemineError("this worker has another fusemine, ONNX Runtime or kind of CPU than the sender")
    with scratch_folder() as scratch:
        path = scratch / "model" / f"model{job.suffix}"
        path.parent.mkdir()
        path.write_bytes(job.content)
        return mine_file(path, job.setting, scratch)


@cache
def miner_version(optimised: bool) -> str:
    """A hash of the code that mines, so that no change to it can leave a stale entry in a cache."""
    if optimised:
        import onnxruntime

        from ort_backend.sessions import nchwc_block

        return f"{miner_version(False)}-{onnxruntime.__version__}-{nchwc_block()}"
    root = Path(__file__).parents[2]
    sources = (file for package in _PACKAGES for file in sorted((root / package).rglob("*.py")))
    version = hashlib.sha256(" ".join(map(importlib.metadata.version, _LIBRARIES)).encode())
    for source in sources:
        version.update(source.read_bytes())
    return version.hexdigest()[:16]
