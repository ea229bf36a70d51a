"""A group as CUDA source, at a few launch shapes.

Each function takes the group's inputs and outputs, dense and aligned to 16 bytes; then its variant's
scratch buffers; then a 64-bit size for each of the group's symbols. The grid is right for any sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, zip_longest
from pathlib import Path

from kernelgen.cuda_elements import ELEMENT_TYPES, CudaWriter
from kernelgen.cuda_passes import ACCUMULATOR_FLOATS, in_launches
from kernelgen.cuda_schedules import LAUNCH_SHAPES, LaunchShape, Sizes, Tiles, schedule
from kernelgen.cuda_teams import TeamWork
from kernelgen.cuda_tiles import TileWork
from kernelgen.expressions import describe
from kernelgen.lowering import lower
from kernelgen.nest import Nest
from opgraph.dims import Dim, product
from opgraph.group import Group, digest

_GUESSED_SIZE = 64
_NARROW_ELEMENTS = 1 << 30
"""Up to this, a 32-bit index has room for the threads past the end too."""

Work = TeamWork | TileWork


@dataclass(frozen=True)
class Launch:
    function: str
    blocks: int
    threads: int
    source: str


@dataclass(frozen=True)
class Variant:
    """One way to run the whole group."""

    launches: tuple[Launch, ...]
    """In order. There are several only where blocks share a row."""
    scratch_bytes: tuple[Dim, ...]
    description: str


@dataclass(frozen=True)
class CudaKernel:
    source: str
    """Self-contained."""
    variants: tuple[Variant, ...]

    @cached_property
    def hash(self) -> str:
        return digest(self.source)


def cuda_kernel(group: Group, warp_width: int = 32, *, tuned: bool = True) -> CudaKernel:
    """Every launch shape that differs, or just the default. Raises `kernelgen.nest.Unsupported`."""
    nest, sizes = lower(group), {name: group.sizes.get(name, _GUESSED_SIZE) for name in group.symbols}
    shapes = LAUNCH_SHAPES if tuned else LAUNCH_SHAPES[:1]
    variants = tuple(dict.fromkeys(_variant(nest, shape, sizes, warp_width) for shape in shapes))
    parts = [f"#define WARP_WIDTH {warp_width}\n{_prelude()}", "\n".join(describe(group))]
    parts += dict.fromkeys(launch.source for variant in variants for launch in variant.launches)
    return CudaKernel("\n".join(parts) + "\n", variants)


@cache
def _prelude() -> str:
    return Path(__file__).with_name("cuda_prelude.h").read_text()


def _variant(nest: Nest, shape: LaunchShape, sizes: Sizes, warp_width: int) -> Variant:
    stages = schedule(nest, shape, sizes)
    threads = max(stage.threads for stage in stages)
    scratch: dict[str, Dim] = {}
    works: list[Sequence[Work]] = []
    for stage in stages:
        if isinstance(stage, Tiles):
            works.append([TileWork(stage, threads)])
            continue
        partials = {}
        for one in (one for each in stage.passes for one in each.accumulations if stage.chunks > 1):
            partials[one] = f"partials{len(scratch)}"
            accumulators = product(row.extent for row in stage.rows.loops) * stage.chunks
            scratch[f"{one.accumulator} *__restrict__ {partials[one]}"] = (
                accumulators * 4 * ACCUMULATOR_FLOATS
            )
        turns = in_launches(stage.passes) if partials else [list(stage.passes)]
        works.append([TeamWork(stage, passes, partials, threads, warp_width) for passes in turns])

    parameters = _parameters(nest.group, list(scratch))
    launches = (
        _launch(nest.group, list(filter(None, turn)), parameters, sizes) for turn in zip_longest(*works)
    )
    schedules = "; ".join(dict.fromkeys(own[0].description for own in works))
    description = f"blocks of {threads} threads; {schedules}"
    return Variant(tuple(launches), tuple(scratch.values()), description)


def _parameters(group: Group, scratch: Sequence[str]) -> list[str]:
    def pointer(name: str) -> str:
        return f"{ELEMENT_TYPES[group.types[name].dtype]} *__restrict__ {name}"

    buffers = [*(f"const {pointer(name)}" for name in group.inputs), *map(pointer, group.outputs)]
    return [*buffers, *scratch, *(f"int64 {name}" for name in group.symbols)]


def _launch(group: Group, works: Sequence[Work], parameters: Sequence[str], sizes: Sizes) -> Launch:
    """Stages are independent, so each takes its own range of one launch's blocks."""
    is_narrow = all(
        tensor.is_static and tensor.elements <= _NARROW_ELEMENTS for tensor in group.types.values()
    )
    out, threads = CudaWriter("int" if is_narrow else "int64"), works[0].threads
    blocks = [work.blocks if isinstance(work.blocks, int) else work.blocks_at(sizes) for work in works]
    with out.block():
        out.line("const int thread = threadIdx.x;")
        if any(isinstance(work, TeamWork) and work.spans_warps for work in works):
            out.line(f"__shared__ float exchange[{threads} * {ACCUMULATOR_FLOATS}];")
        for work, own, end in zip(works, blocks, accumulate(blocks), strict=True):
            out.line(f"// {work.description}")
            first = "blockIdx.x" + f" - {end - own}" * (end > own)
            with ExitStack() as scopes:
                if works[1:]:
                    scopes.enter_context(out.block(f"{'else ' * (end > own)}if (blockIdx.x < {end})"))
                if isinstance(work.blocks, int):
                    out.index("block", first)
                else:
                    head = f"for (int64 block = {first}; block < {work.blocks}; block += {own})"
                    scopes.enter_context(out.block(head))
                work.write(out)
    body = ",\n".join(f"    {parameter}" for parameter in parameters) + ")\n" + "\n".join(out.lines)
    name = f"fused_{digest([group.key, blocks, threads, body])[:12]}"
    # Without the 1, the compiler spills a few registers to reach the next step of occupancy.
    head = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}('
    return Launch(name, sum(blocks), threads, f"\n// Launch with a grid of {sum(blocks)}.\n{head}\n{body}")
