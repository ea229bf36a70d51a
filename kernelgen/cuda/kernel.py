"""A group as CUDA source, at a few launch shapes.

Each function takes the group's inputs and outputs, dense and aligned to 16 bytes; then scratch buffers;
then a 64-bit size for each of the group's symbols. The grid is right for any sizes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kernelgen.cuda.emit_attention import AttentionWork, attending
from kernelgen.cuda.emit_element import ELEMENT_TYPES
from kernelgen.cuda.emit_matmul import ContractionWork, tiled
from kernelgen.cuda.launch_types import Abilities, Variant
from kernelgen.cuda.launches import Launcher
from kernelgen.cuda.libraries.cublas import blas_plan
from kernelgen.cuda.libraries.cudnn import cudnn_plan
from kernelgen.cuda.libraries.plan import LibraryPlan
from kernelgen.cuda.schedule import LAUNCH_SHAPES
from kernelgen.cuda.tensor_cores.attention import mma_attending
from kernelgen.cuda.tensor_cores.matmul import mma_tiled
from kernelgen.ir.contraction import contraction_of
from kernelgen.ir.loop_nest import Nest, Unsupported
from kernelgen.ir.render import describe
from kernelgen.lower.attention import attentions
from kernelgen.lower.group import lower
from opgraph.fusion.group import Group, digest
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.ops.tensors import FLOATS

PLAIN = Abilities()
TENSOR_CORES = Abilities(tensor_cores=FLOATS)
"""Any GPU from sm_80 on, without libraries."""

_GUESSED_SIZE = 64
_HEADERS = {"matmul.h": "Tile<", "mma.h": "MmaTile<"}
"""Each with what shows that a function needs it."""


@dataclass(frozen=True)
class CudaKernel:
    source: str
    """Self-contained."""
    variants: tuple[Variant, ...]

    @cached_property
    def hash(self) -> str:
        calls = [repr(x) for one in self.variants for x in one.steps if x not in one.launches]
        return digest([self.source, *calls] if calls else self.source)


def cuda_kernel(group: Group, gpu: Abilities = PLAIN, *, tuned: bool = True) -> CudaKernel:
    """Every launch shape that differs, or just the default. Raises `kernelgen.ir.loop_nest.Unsupported`.

    With cuBLAS, a lone matmul is left to it. Other groups get variants that call a library, besides our
    own, if it can do their work: a lone convolution, sibling matmuls, and a matmul with a simple epilogue.
    """
    nest, sizes = lower(group), {name: group.sizes.get(name, _GUESSED_SIZE) for name in group.symbols}
    shapes = LAUNCH_SHAPES if tuned else LAUNCH_SHAPES[:1]
    kinds = [group.nodes[at].kind for at in group.working_nodes]
    dtypes = {group.types[node.inputs[0]].dtype for node in group.nodes if node.kind in CONTRACTIONS}
    dtype = dtypes.pop() if len(dtypes) == 1 else ""

    def launchers() -> Iterator[Launcher]:
        return (Launcher(group, shape, sizes, gpu.warp_width, nest.checks) for shape in shapes)

    plans = []
    # A product of depth 1 sums nothing, and is a pointwise op.
    sums = any(stage.reduces for stage in nest.stages)
    if sums and dtype in FLOATS and not group.symbols:
        plans = list(_library_plans(nest, dtype, gpu))
    variants = [_calling(plan, launcher) for plan in plans for launcher in launchers()]
    if not (gpu.cublas and sums and kinds == ["matmul"]):
        mma_dtype = dtype if dtype in gpu.tensor_cores else ""
        own = [_own(nest, launcher, mma_dtype) for launcher in launchers()]
        variants += [variant for variant, _ in own]
        # Most of an instruction's rows would be idle, and the ordinary cores may be quicker.
        if tuned and any(variant.mma_dtype and is_thin for variant, is_thin in own):
            variants += [_own(nest, launcher, "")[0] for launcher in launchers()]
    elif not plans:
        raise Unsupported("cuBLAS cannot run this matmul, so it has no baseline")
    functions = dict.fromkeys(launch.source for variant in variants for launch in variant.launches)
    parts = [f"#define WARP_WIDTH {gpu.warp_width}\n{_header('prelude.h')}"]
    parts += [_header(name) for name, sign in _HEADERS.items() if any(sign in text for text in functions)]
    return CudaKernel(
        "\n".join([*parts, *describe(group), *functions]) + "\n", tuple(dict.fromkeys(variants))
    )


@cache
def _header(name: str) -> str:
    return (Path(__file__).with_name("include") / name).read_text()


def _library_plans(nest: Nest, dtype: str, gpu: Abilities) -> Iterator[LibraryPlan]:
    group, tf32 = nest.group, dtype == "f32" and dtype in gpu.tensor_cores
    is_lone = len(group.working_nodes) == 1
    if gpu.cudnn and is_lone and (plan := cudnn_plan(group, tf32)):
        yield plan
    if gpu.cublas and (is_lone or group.family in ("matmul_epilogue", "batched_matmul")):
        fused, plain = (blas_plan(nest, dtype, tf32, epilogues) for epilogues in (True, False))
        # A call that leaves the rest of the group to a launch is no fusion, but the other side of its label.
        for plan in filter(None, [fused] if fused == plain else [fused, plain]):
            if is_lone or group.family == "batched_matmul" or not (plan.setup or plan.before or plan.after):
                yield plan


def _own(nest: Nest, launcher: Launcher, mma_dtype: str) -> tuple[Variant, bool]:
    """Also tells whether a product has a side of very few rows."""
    group, shape, sizes = nest.group, launcher.shape, launcher.sizes
    products: list[AttentionWork | ContractionWork] = []
    stages, merges, uses_mma = [], [], False
    for at, attention in enumerate(attentions(group) if group.family == "attention" else ()):
        name, uses_mma = f"attended{at}", bool(mma_dtype)
        if mma_dtype:
            products.append(work := mma_attending(attention, mma_dtype, shape, sizes, name))
        else:
            products.append(work := attending(attention, shape, sizes, name))
        launcher.reserve(work.scratch_bytes, "float")
        merges += [work.merging] if work.merging else []
    for stage in nest.stages:
        contraction = contraction_of(stage)
        if contraction and mma_dtype and (tiles := mma_tiled(contraction, mma_dtype, shape, sizes)):
            products.append(tiles)
            uses_mma = True
        elif contraction and (tiles := tiled(contraction, shape, sizes)):
            products.append(tiles)
        else:
            stages.append(stage)
    variant = Variant(
        (*launcher.launches(stages, products), *launcher.launches(merges)),
        launcher.description,
        launcher.scratch_bytes,
        multiplies=any(node.kind in CONTRACTIONS for node in group.nodes),
        mma_dtype=mma_dtype * uses_mma,
    )
    return variant, any(work.is_thin for work in products)


def _calling(plan: LibraryPlan, launcher: Launcher) -> Variant:
    untimed = Launcher(launcher.group, LAUNCH_SHAPES[0], launcher.sizes, launcher.warp_width)
    for name, tensor in plan.scratch.items():
        for each in (untimed, launcher):
            each.reserve({name: tensor.nbytes}, ELEMENT_TYPES[tensor.dtype])
    setup = tuple(untimed.launches(plan.setup))
    steps = (*launcher.launches(plan.before), *plan.calls, *launcher.launches(plan.after))
    description = "; ".join(filter(None, [plan.description, launcher.description]))
    return Variant(steps, description, launcher.scratch_bytes, setup, plan.weight_buffers, multiplies=True)
