"""A group as CUDA source, at a few launch shapes.

Each function takes the group's inputs and outputs, dense and aligned to 16 bytes; then scratch buffers;
then a 64-bit size for each of the group's symbols. The grid is right for any sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kernelgen.cuda.cublas_plan import BlasPlan, blas_plan
from kernelgen.cuda.emit_attention import attending
from kernelgen.cuda.emit_element import ELEMENT_TYPES
from kernelgen.cuda.emit_matmul import tiled
from kernelgen.cuda.launch_types import Gemm, Launch, Variant
from kernelgen.cuda.launches import Launcher, Work
from kernelgen.cuda.schedule import LAUNCH_SHAPES
from kernelgen.ir.contraction import contraction_of
from kernelgen.ir.loop_nest import Nest, Unsupported
from kernelgen.ir.render import describe
from kernelgen.lower.attention import attentions
from kernelgen.lower.group import lower
from opgraph.fusion.group import Group, digest
from opgraph.ops.kinds import CONTRACTIONS

_GUESSED_SIZE = 64


@dataclass(frozen=True)
class CudaKernel:
    source: str
    """Self-contained."""
    variants: tuple[Variant, ...]

    @cached_property
    def hash(self) -> str:
        calls = [repr(x) for one in self.variants for x in one.steps if x not in one.launches]
        return digest([self.source, *calls] if calls else self.source)


def cuda_kernel(
    group: Group, warp_width: int = 32, *, tuned: bool = True, cublas: bool = False
) -> CudaKernel:
    """Every launch shape that differs, or just the default. Raises `kernelgen.ir.loop_nest.Unsupported`.

    With `cublas`, a lone matmul is left to cuBLAS. A lone convolution and sibling matmuls get variants that
    call it, besides our own.
    """
    nest, sizes = lower(group), {name: group.sizes.get(name, _GUESSED_SIZE) for name in group.symbols}
    shapes = LAUNCH_SHAPES if tuned else LAUNCH_SHAPES[:1]
    kinds = [group.nodes[at].kind for at in group.working_nodes]
    # A product of depth 1 sums nothing, and is a pointwise op.
    cublas &= any(stage.reduces for stage in nest.stages)
    variants = []
    if cublas and (kinds in (["matmul"], ["conv"]) or group.family == "batched_matmul"):
        if plan := blas_plan(nest):
            variants += [_calling(plan, Launcher(group, x, sizes, warp_width, nest.checks)) for x in shapes]
        elif kinds == ["matmul"]:
            raise Unsupported("cuBLAS cannot run this matmul, so it has no baseline")
    if not (cublas and kinds == ["matmul"]):
        variants += [_own(nest, Launcher(group, x, sizes, warp_width, nest.checks)) for x in shapes]
    functions = dict.fromkeys(launch.source for variant in variants for launch in variant.launches)
    parts = [f"#define WARP_WIDTH {warp_width}\n{_header('prelude.h')}"]
    parts += [_header("matmul.h")] * any("Tile<" in function for function in functions)
    return CudaKernel(
        "\n".join([*parts, *describe(group), *functions]) + "\n", tuple(dict.fromkeys(variants))
    )


@cache
def _header(name: str) -> str:
    return (Path(__file__).with_name("include") / name).read_text()


def _own(nest: Nest, launcher: Launcher) -> Variant:
    group, shape, sizes = nest.group, launcher.shape, launcher.sizes
    products: list[Work] = []
    stages, merges = [], []
    for at, attention in enumerate(attentions(group) if group.family == "attention" else ()):
        products.append(work := attending(attention, shape, sizes, f"attended{at}"))
        launcher.reserve(work.scratch_bytes, "float")
        merges += [work.merging] if work.merging else []
    for stage in nest.stages:
        if (contraction := contraction_of(stage)) and (tiles := tiled(contraction, shape, sizes)):
            products.append(tiles)
        else:
            stages.append(stage)
    steps = (*launcher.launches(stages, products), *launcher.launches(merges))
    multiplies = any(node.kind in CONTRACTIONS for node in group.nodes)
    return Variant(steps, launcher.description, launcher.scratch_bytes, multiplies=multiplies)


def _calling(plan: BlasPlan, launcher: Launcher) -> Variant:
    untimed = Launcher(launcher.group, LAUNCH_SHAPES[0], launcher.sizes, launcher.warp_width)
    for name, tensor in plan.scratch.items():
        for each in (untimed, launcher):
            each.reserve({name: tensor.nbytes}, ELEMENT_TYPES[tensor.dtype])
    setup = tuple(untimed.launches(plan.setup))
    steps: tuple[Launch | Gemm, ...]
    steps = (*launcher.launches(plan.before), *plan.gemms, *launcher.launches(plan.after))
    description = "; ".join(filter(None, [plan.description, launcher.description]))
    return Variant(steps, description, launcher.scratch_bytes, setup, plan.weight_buffers, multiplies=True)
