"""Compiles the CUDA kernels of the groups in the zoo's core, at every launch shape."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

from discovery.mining.mine import mine
from fusemine.workspace.shipped import ZOO_CORE
from gpu_profiler.backends.cuda.device import resources_of
from gpu_profiler.backends.cuda.nvrtc import CudaCompileError, compile_cuda
from kernelgen.cuda.kernel import TENSOR_CORES, cuda_kernel

SMALL_GROUP_OPS = 16
EVERYTHING = replace(TENSOR_CORES, cublas=True, cudnn=True)


def zoo_groups():
    """Every group that the profiler would build for a mined sample: the whole, and each part."""
    mining = mine(ZOO_CORE, target="cuda")
    samples = [mined.sample for mined in (*mining.merges, *mining.patterns)]
    groups = {group for s in samples for group in (s.group, *(part.group for part in s.part_cuts))}
    return sorted(groups, key=lambda group: (group.family, group.key))


def every(step, groups):
    """Every `step`th group of each family, so that a sample misses none."""
    return [group for _, own in groupby(groups, lambda group: group.family) for group in list(own)[::step]]


def compiled(group, sm, cache_dir):
    """The resources of each launch shape, or the compiler's complaint."""
    kernel = cuda_kernel(group, EVERYTHING)
    try:
        cubin = compile_cuda(kernel.source, sm, cache_dir)
    except CudaCompileError as error:
        return str(error)
    return [resources_of(variant, cubin, sm) for variant in kernel.variants if variant.launches]


def report(groups, sm, cache_dir, jobs):
    """Gives how many groups miss the target."""
    with ThreadPoolExecutor(jobs) as pool:
        results = dict(
            zip(groups, pool.map(lambda group: compiled(group, sm, cache_dir), groups), strict=True)
        )
    errors = {group: result for group, result in results.items() if isinstance(result, str)}
    built = {group: result for group, result in results.items() if group not in errors}
    shapes = [resources for result in built.values() for resources in result]
    spills = {group: max((r.spill_bytes for r in result), default=0) for group, result in built.items()}
    spilling = {group: most for group, most in spills.items() if most}
    small = [group for group in spilling if len(group.working_nodes) <= SMALL_GROUP_OPS]
    over_limits = sum(not resources.occupancy for resources in shapes)
    for group, problem in (errors | {group: f"spills {n} bytes" for group, n in spilling.items()}).items():
        print(f"  {group.key} {' '.join(node.op for node in group.nodes)}: {problem}")
    print(
        f"sm_{sm}: {len(built)} of {len(groups)} groups compile, in {len(shapes)} launch shapes; "
        f"{len(spilling)} spill, {len(small)} of them with up to {SMALL_GROUP_OPS} ops; "
        f"{over_limits} over the limits; at most {max(r.registers for r in shapes)} registers"
    )
    return len(errors) + len(small) + over_limits
