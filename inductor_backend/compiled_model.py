"""In a worker: one program under `torch.compile`, with any number of sets of options."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import metrics
from torch._inductor.codecache import PyCodeCache
from torch.utils._pytree import tree_leaves

from inductor_backend.programs import read_program
from inductor_backend.workload import Built, Options, Workload
from opgraph.pytorch.export import failing_as
from opgraph.pytorch.pt2_files import naming

_TURN_S = 0.02


class CompiledModel:
    def __init__(self, workload: Workload) -> None:
        torch.set_num_threads(workload.threads)
        self._workload, self._kernel_s = workload, 0.0
        self._program = read_program(
            workload.path, workload.dims, workload.device, workload.seed, workload.feeds
        )
        self._sides: dict[str, Any] = {}
        self.reload()
        with naming(workload.path), failing_as("PyTorch cannot run it"):
            self._eager = self._run(self._program.module)

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def reload(self) -> None:
        """Onto other pages, and as the arguments were before a run changed any."""
        self._arguments = [x.clone() if isinstance(x, torch.Tensor) else x for x in self._program.arguments]
        for at in self._program.parameters if self._workload.backward else ():
            self._arguments[at].requires_grad_(self._arguments[at].is_floating_point())

    def build(self, side: str, options: Options) -> Built:
        self.reload()
        before = metrics.generated_kernel_count
        with naming(self._workload.path), failing_as("torch.compile fails on it"):
            self._sides[side] = torch.compile(self._program.module, options=options(), dynamic=False)
            results = self._run(self._sides[side])
        for module in PyCodeCache.modules:
            kernels = {name: each for name, each in vars(module).items() if name.startswith("cpp_fused")}
            vars(module).update({name: self._clocked(each) for name, each in kernels.items()})
        errors = [error_of(got, wanted) for got, wanted in zip(results, self._eager, strict=True)]
        return Built(
            metrics.generated_kernel_count - before,
            errors,
            max((torch.finfo(x.dtype).eps for x in self._eager if x.is_floating_point()), default=0),
            self._program.sizes,
            self._program.has_weights,
        )

    def turn(self, side: str) -> tuple[float, float]:
        """The milliseconds of a run, and of its generated kernels. A first run counts only if it is long."""
        runs_s: list[tuple[float, float]] = []
        while sum(whole_s for whole_s, _ in runs_s) < _TURN_S:
            self._kernel_s, started = 0, time.perf_counter()
            self._run(self._sides[side])
            runs_s.append((time.perf_counter() - started, self._kernel_s))
        whole_s, kernel_s = map(statistics.median, zip(*runs_s[1:] or runs_s, strict=True))
        return 1e3 * whole_s, 1e3 * kernel_s if self._workload.device == "cpu" else self._triton_ms(side)

    def _run(self, model: Any) -> list[Any]:
        """Gives the outputs, or the gradients of a training step."""
        with torch.set_grad_enabled(self._workload.backward):
            results = [x for x in tree_leaves(model(*self._arguments)) if isinstance(x, torch.Tensor)]
            if self._workload.backward:
                loss = sum(x.float().sin().sum() for x in results if x.requires_grad)
                trained = [x for x in self._arguments if getattr(x, "requires_grad", False)]
                gradients = torch.autograd.grad(loss, trained, allow_unused=True)
                results = [each for each in gradients if each is not None]
        if self._workload.device != "cpu":
            torch.cuda.synchronize(self._workload.device)
        return results

    def _clocked(self, kernel: Any) -> Callable[..., None]:
        def clocked(*arguments: Any) -> None:
            started = time.perf_counter()
            kernel(*arguments)
            self._kernel_s += time.perf_counter() - started

        return kernel if kernel.__name__ == clocked.__name__ else clocked

    def _triton_ms(self, side: str) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._run(self._sides[side])
        events = (event for event in profile.key_averages() if event.key.startswith("triton_"))
        return float(sum(event.self_device_time_total for event in events) / 1e3)


def error_of(got: Any, wanted: Any) -> float:
    """The largest, as a share of the largest magnitude. Infinite if only one side is finite somewhere."""
    if got.shape != wanted.shape or not torch.equal(got.isfinite(), finite := wanted.isfinite()):
        return float("inf")
    wide = torch.promote_types(wanted.dtype, torch.float64)
    got, wanted = got[finite].to(wide), wanted[finite].to(wide)
    return float((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)) if finite.any() else 0.0
