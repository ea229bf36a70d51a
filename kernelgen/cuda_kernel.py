"""A group as CUDA source, at a few launch shapes.

Each function takes the group's inputs and outputs, dense and aligned to 16 bytes; then scratch buffers;
then a 64-bit size for each of the group's symbols. The grid is right for any sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kernelgen.attention_lowering import attentions
from kernelgen.contraction import contraction_of
from kernelgen.cuda_attention import attending
from kernelgen.cuda_blas import BlasPlan, blas_plan
from kernelgen.cuda_contraction import tiled
from kernelgen.cuda_elements import ELEMENT_TYPES
from kernelgen.cuda_launches import Launcher, Work
from kernelgen.cuda_schedules import LAUNCH_SHAPES
from kernelgen.cuda_steps import Gemm, Launch, Variant
from kernelgen.expressions import describe
from kernelgen.lowering import lower
from kernelgen.nest import Nest, Unsupported
from opgraph.group import Group, digest
from opgraph.kinds import CONTRACTIONS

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
    """Every launch shape that differs, or just the default. Raises `kernelgen.nest.Unsupported`.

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
    parts = [f"#define WARP_WIDTH {warp_width}\n{_header('cuda_prelude.h')}"]
    parts += [_header("cuda_products.h")] * any("Tile<" in function for function in functions)
    return CudaKernel(
        "\n".join([*parts, *describe(group), *functions]) + "\n", tuple(dict.fromkeys(variants))
    )


@cache
def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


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
