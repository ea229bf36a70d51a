"""Groups become custom ops, and those a kernel library that ONNX Runtime can load."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_profiler.backends.cpu.compiler import CompileError, Compiler, inlined
from gpu_profiler.measure.flop_estimate import WORK_A_CYCLE, work_of
from kernelgen.cpu.kernel import CKernel, c_kernel, c_source
from opgraph.fusion.group import Group, digest
from opgraph.ops.dims import Dim, Shape, never_negative
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from opgraph.ops.tensors import DTYPES, TensorType

DOMAIN_PREFIX = "fusemine"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class FusedOp:
    name: str
    """Hashes the group and the kernel's source, so that no library has another kernel by this name."""
    group: Group
    kernel: CKernel


@dataclass(frozen=True)
class Library:
    path: Path
    domain: str
    fallbacks: Mapping[FusedOp, bytes]


def fused_op(group: Group, lanes: int) -> FusedOp:
    """Raises `kernelgen.ir.loop_nest.Unsupported`."""
    kernel = c_kernel(group, lanes)
    content = digest([group.key, c_source([kernel], lanes)])
    return FusedOp(op_prefix(group.family) + content, group, kernel)


def op_prefix(family: str) -> str:
    return f"Fused{family.title().replace('_', '')}_"


def build_library(fallbacks: Mapping[FusedOp, bytes], compiler: Compiler, cache_dir: Path) -> Library:
    """Each op comes with the ONNX model that runs where its kernel cannot. Raises `CompileError`."""
    ordered = sorted(fallbacks, key=lambda op: op.name)
    runtime = inlined(_HERE / "runtime.c")
    domain = f"{DOMAIN_PREFIX}.{digest([[(op.name, fallbacks[op].hex()) for op in ordered], runtime])}"
    sources = [c_source(batch, compiler.lanes) for batch in _batches(ordered)]
    table = _table({op: fallbacks[op] for op in ordered}, domain, compiler)
    return Library(compiler.build([*sources, table], cache_dir, baseline=[runtime]), domain, fallbacks)


def failing_ops(ops: Sequence[FusedOp], compiler: Compiler, cache_dir: Path) -> dict[FusedOp, str]:
    """The ops whose kernels do not compile, with what the compiler said.

    Raises `CompileError` if the fault is the compiler's, which then fails without any kernel too.
    """
    batches = [[], *([op.kernel] for op in ops)]
    empty, *results = compiler.build_each([c_source(batch, compiler.lanes) for batch in batches], cache_dir)
    if isinstance(empty, CompileError):
        raise empty
    return {op: str(said) for op, said in zip(ops, results, strict=True) if isinstance(said, CompileError)}


def is_kernel_library(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content[:4] == b"\x7fELF" and content.find(b"fusemine: %s runs as a kernel") >= 0


def _batches(ops: Sequence[FusedOp]) -> list[list[CKernel]]:
    """Few and even, since each pays for the prelude. Their number may not vary, or the bytes would."""
    kernels = sorted({op.kernel.name: op.kernel for op in ops}.values(), key=lambda k: len(k.source))
    count = min(1 + len(kernels) // 4, 2 + len(kernels) // 64 * 2)
    return [kernels[at::count] for at in range(count)]


def _table(ops: Mapping[FusedOp, bytes], domain: str, compiler: Compiler) -> str:
    macros = " ".join(sorted(filter(str.isupper, compiler.macros)))
    return "\n".join([
        inlined(_HERE / "op_table.h"),
        *(_declarations(op, fallback) for op, fallback in ops.items()),
        f'const char fusemine_domain[] = "{domain}";',
        f'const char fusemine_compiler_macros[] = " {macros} ";',
        f"const size_t fusemine_op_count = {len(ops)};",
        "const FusedOp fusemine_ops[] = {",
        *map(_row, ops),
        "};\n",
    ])  # fmt: skip


def _declarations(op: FusedOp, fallback: bytes) -> str:
    group = op.group
    packed = {x: replace(group.types[x], shape=p.packed_shape) for x, p in op.kernel.packings.items()}
    taken = {**group.types, **packed}
    names = _listed(f'"{name}"' for name in (*group.inputs, *group.outputs))
    return "\n".join([
        f"int {op.kernel.name}(void *const *, const int64_t *, int64_t, int64_t);",
        f"static int64_t measure_{op.name}(const int64_t *sizes, int64_t *extents) {{",
        *(f"    const int64_t {name} = sizes[{at}];" for at, name in enumerate(group.symbols)),
        *(f"    if ({condition}) return -1;" for condition in _left_to_fallback(group)),
        *(f"    extents[{at}] = {dim};" for at, dim in enumerate(_output_extents(group))),
        f"    return ({work_of(group)}) / {WORK_A_CYCLE};",
        "}",
        f"static const char *const names_{op.name}[] = {{{names}}};",
        f"static const unsigned char fallback_{op.name}[] = {{{_listed(fallback)}}};",
        f"static const Tensor tensors_{op.name}[] = {{",
        *(_tensor(taken[x], _input_extents(group, taken[x].shape)) for x in group.inputs),
        *(_tensor(group.types[v], "NULL") for v in group.outputs),
        "};\n",
    ])  # fmt: skip


def _row(op: FusedOp) -> str:
    group = op.group
    counts = map(len, (group.inputs, group.outputs, group.symbols, _output_extents(group)))
    tables = [f"{table}_{op.name}" for table in ("tensors", "names", "fallback", "sizeof fallback")]
    return f'    {{"{op.name}", {op.kernel.name}, measure_{op.name}, {_listed([*counts, *tables])}}},'


def _left_to_fallback(group: Group) -> list[str]:
    """Conditions on the sizes. What a mean, a reshape or a window makes of nothing, the runtime says."""
    conditions = [
        f"{dim} < 0" for tensor in group.types.values() for dim in tensor.shape if not never_negative(dim)
    ]
    for node in (node for node in group.nodes if node.kind not in ("pointwise", "layout")):
        shapes = (group.types[value].shape for value in (*node.inputs, *node.outputs) if value)
        conditions += (f"{dim} == 0" for shape in shapes for dim in shape if not isinstance(dim, int))
    return sorted(set(conditions))


def _tensor(tensor: TensorType, extents: str) -> str:
    fields = [int(DTYPE_CODES[tensor.dtype]), DTYPES[tensor.dtype].itemsize, len(tensor.shape), extents]
    return f"    {{{_listed(fields)}}},"


def _input_extents(group: Group, shape: Shape) -> str:
    extents = [d if isinstance(d, int) else f"SIZE({group.symbols.index(str(d))})" for d in shape]
    return f"(const int64_t[]){{{_listed(extents)}}}" if shape else "NULL"


def _output_extents(group: Group) -> list[Dim]:
    return [dim for value in group.outputs for dim in group.types[value].shape]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
