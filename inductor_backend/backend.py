"""Inductor as a backend. PyTorch is imported only when it is needed, since that takes seconds."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_profiler.backends.backend import CompilerBackend
from gpu_profiler.backends.registry import backend_of
from gpu_profiler.measure.device import Device
from hostutil.errors import FusemineError, ModelError
from hostutil.user_cache import get_or_build_files
from inductor_backend.workload import Workload
from kernelgen.ir.loop_nest import Unsupported
from opgraph.fusion.group import Group
from opgraph.fusion.sample import Sample
from opgraph.pytorch.pt2_files import is_pt2, naming
from rule_export.exporters import standalone
from rule_export.exporters.module.compilers import KNOWN_TORCH

_READERS = ("programs.py", "sites.py"), ("fx_sites.py", "fx_reader.py")
"""The files that decide a program's samples: of this package, and of an exported module."""

_ALWAYS = (
    "By default Inductor inlines a computed value into each of its readers, and so computes it again "
    "wherever it is broadcast or reused. It stores such a value only if that has many operands or ops"
)


class InductorBackend(CompilerBackend):
    def __init__(self, device_type: str) -> None:
        self.device_type, self.runs_on_host = device_type, device_type == "cpu"
        self.source_suffix = "cpp" if self.runs_on_host else "py"
        self.by_default = _ALWAYS + ", or holds an exp, log, sigmoid or tanh" * self.runs_on_host + "."
        if not self.runs_on_host:
            gpu = backend_of(device_type)
            self.swept_bytes, self.swept_dtypes = gpu.swept_bytes, gpu.swept_dtypes

    @cached_property
    def version(self) -> str:
        folders = Path(__file__).parent, Path(standalone.__file__).parent
        files = (folder / name for folder, names in zip(folders, _READERS, strict=True) for name in names)
        return f"{torch_version()} {hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}"

    def require_tools(self) -> None:
        torch_version()

    def can_build(self, group: Group) -> bool:
        from inductor_backend.lowering import why_unwritten

        return not why_unwritten(group)

    def open(self, threads: int, index: int, cache_dir: Path) -> Device[Any]:
        self.require_tools()
        from inductor_backend.device import open_inductor

        return open_inductor(self.device_type, threads, index, cache_dir)

    def source(self, group: Group, device_name: str = "") -> str:
        """What Inductor writes by default, for this machine."""
        try:
            self._require_device()
        except FusemineError as error:
            raise Unsupported(str(error)) from None
        from inductor_backend.kernels import cpp_kernels
        from inductor_backend.lowering import inductor_source

        source = inductor_source(group, (), self.device_type, threads=1)
        return "\n".join(cpp_kernels(source).values()).strip() or source

    def decisions(self, path: Path, dims: Mapping[str, int]) -> tuple[list[Sample], Mapping[str, int]]:
        """Tracing takes seconds, so the user's cache keeps them for every workspace."""
        require_program(path)

        def traced(_: Path) -> str:
            self._require_device()
            from inductor_backend.programs import read_program
            from inductor_backend.sites import inlined_samples
            from opgraph.pytorch.export import failing_as

            program = read_program(path, dims, self.device_type)
            with naming(path), failing_as("Inductor cannot lower it"):
                return json.dumps([[each.to_json() for each in inlined_samples(program)], program.sizes])

        with path.open("rb") as file:
            key = [
                hashlib.file_digest(file, "sha256").hexdigest(),
                self.device_type,
                dict(dims),
                self.version,
            ]
        samples, sizes = json.loads(get_or_build_files("sites", key, traced).note)
        return list(map(Sample.from_json, samples)), sizes

    def model_us(self, path: Path, dims: Mapping[str, int], threads: int) -> float:
        from inductor_backend.compare import default_ms

        return 1e3 * default_ms(Workload(path, dims, self.device_type, threads))

    def _require_device(self) -> None:
        self.require_tools()
        if not self.runs_on_host:
            from inductor_backend.device import require_gpu

            require_gpu(0)


def require_program(path: Path) -> None:
    if not is_pt2(path):
        why = "Inductor compiles PyTorch programs" if path.exists() else "there is no such file"
        raise ModelError(f"{path}: {why}; give a .pt2 file from torch.export.save")


def torch_version() -> str:
    """Raises `FusemineError` unless it is one whose internals are known."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise FusemineError("Inductor needs the extra `torch`: pip install 'fusemine[torch]'") from None
    if not version.startswith(f"{KNOWN_TORCH}."):
        raise FusemineError(
            f"fusemine knows the Inductor of PyTorch {KNOWN_TORCH}, and this is {version}: "
            "pip install 'fusemine[torch]'"
        )
    return version
