"""Calls of a library, with our own stages before and after them."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelgen.cuda.launch_types import Convolution, Gemm
from kernelgen.ir.loop_nest import Stage
from opgraph.ops.tensors import TensorType

MOST_ELEMENTS = 1 << 30
"""In one scratch buffer, or along one side of a call: beyond it, 32 bits would not do."""


@dataclass
class LibraryPlan:
    setup: list[Stage] = field(default_factory=list)
    """Copies of constant weights, made once."""
    before: list[Stage] = field(default_factory=list)
    calls: list[Gemm | Convolution] = field(default_factory=list)
    after: list[Stage] = field(default_factory=list)
    scratch: dict[str, TensorType] = field(default_factory=dict)

    @property
    def weight_buffers(self) -> frozenset[str]:
        return frozenset(x.access.buffer for stage in self.setup for one in stage.passes for x in one.stores)

    @property
    def description(self) -> str:
        return " and ".join(_described(call) + ", TF32 allowed" * call.tf32 for call in self.calls)


def _described(call: Gemm | Convolution) -> str:
    if isinstance(call, Convolution):
        return "cuDNN"
    epilogue = " and ".join(filter(None, ["bias" * bool(call.bias), call.activation]))
    shape = f"{f'{call.batch} x ' * (call.batch > 1)}{call.m} x {call.n} x {call.k}"
    return f"cuBLAS, {shape}" + f" with {epilogue}" * bool(epilogue)
