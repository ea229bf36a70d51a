"""Groups become custom ops, and those a kernel library that ONNX Runtime can load."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from gpu_profiler.backends.cpu.compiler import ISAS, CompileError, Compiler, inlined
from gpu_profiler.measure.flop_estimate import WORK_A_CYCLE, work_of
from kernelgen.cpu.kernel import CKernel, c_kernel, c_source
from kernelgen.ir.packing import Packing
from opgraph.fusion.group import Group, digest
from opgraph.fusion.group_sizes import Observed, bindings
from opgraph.ops.dims import Dim, Shape, symbol
from opgraph.ops.onnx_dtypes import DTYPE_CODES
from opgraph.ops.tensors import DTYPES, TensorType
from ort_backend.emit.repacking import copies

DOMAIN_PREFIX = "fusemine"
_HERE = Path(__file__).parent
_Build = tuple[Compiler, CKernel]


@dataclass(frozen=True)
class FusedOp:
    name: str
    """Hashes the group and the kernel's source, so that no library has another kernel by this name."""
    group: Group
    kernel: CKernel
    packings: Mapping[str, Packing] = field(compare=False)
    """Of the inputs as the model holds them. The library repacks them for a kernel that wants others."""
    is_twin: bool = False
    """It belongs to a portable model's branch for the other NCHWc block size."""

    def as_twin(self, packings: Mapping[str, Packing]) -> FusedOp:
        name = op_prefix(self.group.family) + digest([self.name, repr(sorted(packings.items()))])
        return replace(self, name=name, packings=packings, is_twin=True)


@dataclass(frozen=True)
class Library:
    path: Path
    domain: str
    fallbacks: Mapping[FusedOp, bytes]


def fused_op(group: Group, lanes: int) -> FusedOp:
    """Raises `kernelgen.ir.loop_nest.Unsupported`."""
    kernel = c_kernel(group, lanes)
    content = digest([group.key, c_source([kernel], lanes)])
    return FusedOp(op_prefix(group.family) + content, group, kernel, kernel.packings)


def op_prefix(family: str) -> str:
    return f"Fused{family.title().replace('_', '')}_"


def build_library(
    fallbacks: Mapping[FusedOp, bytes], compiler: Compiler, cache_dir: Path, every_isa: bool = False
) -> Library:
    """Each op comes with the ONNX model that runs where its kernel cannot. Raises `CompileError`."""
    ops = dict(sorted(fallbacks.items(), key=lambda item: item[0].name))
    compilers = _compilers(compiler, every_isa)
    builds = {op: [_build_for(op, each, compilers, compiler) for each in compilers] for op in ops}
    # Twins are compiled apart, so that the others may be in the cache from an earlier library.
    own = dict.fromkeys(build for op in ops if not op.is_twin for build in builds[op])
    twins = [build for op in ops for build in builds[op] if build not in own]
    units = [
        (each, _source(batch, each))
        for each, side in product(compilers, (own, twins))
        for batch in _batches(kernel for built_by, kernel in side if built_by == each)
        if batch
    ]
    runtime, sources = inlined(_HERE / "runtime.c"), [source for _, source in units]
    domain = f"{DOMAIN_PREFIX}.{digest([[(op.name, ops[op].hex()) for op in ops], runtime, sources])}"
    path = compiler.baseline.build([runtime, _table(ops, builds, compilers, domain)], cache_dir, units)
    return Library(path, domain, fallbacks)


def failing_ops(
    ops: Sequence[FusedOp], compiler: Compiler, cache_dir: Path, every_isa: bool = False
) -> dict[FusedOp, str]:
    """The ops whose kernels do not compile, with what the compiler said.

    Raises `CompileError` if the fault is the compiler's, which then fails without any kernel too.
    """
    failing = {}
    for each in _compilers(compiler, every_isa):
        batches = [[], *([_kernel_for(op, each, compiler)] for op in ops)]
        empty, *results = each.build_each([_source(batch, each) for batch in batches], cache_dir)
        if isinstance(empty, CompileError):
            raise empty
        for op, said in zip(ops, results, strict=True):
            if isinstance(said, CompileError):
                failing[op] = str(said)
    return failing


def is_kernel_library(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content[:4] == b"\x7fELF" and content.find(b"fusemine: %s runs as a kernel") >= 0


def _compilers(home: Compiler, every_isa: bool) -> list[Compiler]:
    return [home if isa == home.isa else home.for_isa(isa) for isa in ISAS] if every_isa else [home]


def _kernel_for(op: FusedOp, compiler: Compiler, home: Compiler) -> CKernel:
    return op.kernel if compiler == home else c_kernel(op.group, compiler.lanes)


def _build_for(op: FusedOp, wanted: Compiler, compilers: Sequence[Compiler], home: Compiler) -> _Build:
    """A CPU with wider vectors than a group's NCHWc block never runs that group, and needs no code for it."""
    blocks = [node.attrs["block"] for node in op.group.nodes if node.attrs.get("block", 1) > 1]
    lanes = min([wanted.lanes, *blocks])
    compiler = next((each for each in compilers if each.lanes == lanes), wanted)
    return compiler, _kernel_for(op, compiler, home)


def _batches(kernels: Iterable[CKernel]) -> list[list[CKernel]]:
    """Few and even, since each pays for the prelude. Their number may not vary, or the bytes would."""
    distinct = sorted({kernel.name: kernel for kernel in kernels}.values(), key=lambda k: len(k.source))
    count = min(1 + len(distinct) // 4, 2 + len(distinct) // 64 * 2)
    return [distinct[at::count] for at in range(count)]


def _symbol(kernel: CKernel, compiler: Compiler) -> str:
    return f"{kernel.name}_{compiler.isa}"


def _source(kernels: Sequence[CKernel], compiler: Compiler) -> str:
    names = (f"#define {kernel.name} {_symbol(kernel, compiler)}\n" for kernel in kernels)
    return "".join(names) + c_source(kernels, compiler.lanes)


def _table(
    ops: Mapping[FusedOp, bytes],
    builds: Mapping[FusedOp, Sequence[_Build]],
    compilers: Sequence[Compiler],
    domain: str,
) -> str:
    return "\n".join([
        inlined(_HERE / "op_table.h"),
        *(_variants(op, builds[op]) for op in ops),
        *(_declarations(op, fallback) for op, fallback in ops.items()),
        f'const char fusemine_domain[] = "{domain}";',
        f"const size_t fusemine_isa_count = {len(compilers)};",
        "const Isa fusemine_isas[] = {",
        *map(_isa_row, compilers),
        "};",
        f"const size_t fusemine_op_count = {len(ops)};",
        "const FusedOp fusemine_ops[] = {",
        *map(_row, ops),
        "};\n",
    ])  # fmt: skip


def _isa_row(compiler: Compiler) -> str:
    macros = " ".join(sorted(filter(str.isupper, compiler.macros)))
    return f'    {{"{compiler.isa}", " {macros} "}},'


def _variants(op: FusedOp, builds: Sequence[_Build]) -> str:
    named = [(_symbol(kernel, compiler), kernel) for compiler, kernel in builds]
    return "\n".join([
        *(f"int {symbol}(void *const *, const int64_t *, int64_t, int64_t);" for symbol, _ in named),
        f"static const Variant variants_{op.name}[] = {{",
        *(f"    {{{symbol}, {_repacking(op, kernel)}}}," for symbol, kernel in named),
        "};",
    ])  # fmt: skip


def _repacking(op: FusedOp, kernel: CKernel) -> str:
    rows = [
        _braced([at, copy.elements, len(copy.axes), f"(const Axis[]){_braced(map(_braced, copy.axes))}"])
        for at, name in enumerate(op.group.inputs)
        for copy in copies(op.packings.get(name), kernel.packings.get(name))
    ]
    return f"{len(rows)}, (const Copy[]){_braced(rows)}" if rows else "0, NULL"


def _declarations(op: FusedOp, fallback: bytes) -> str:
    group = op.group
    packed = {x: replace(group.types[x], shape=p.packed_shape) for x, p in op.packings.items()}
    inputs = {x: packed.get(x, group.types[x]) for x in group.inputs}
    names = _listed(f'"{name}"' for name in (*group.inputs, *group.outputs))
    return "\n".join([
        f"static int64_t measure_{op.name}(void *const *inputs, int64_t *sizes, int64_t *extents) {{",
        *(f"    {line}" for line in _size_checks(group)),
        *(f"    if ({condition}) return -1;" for condition in _left_to_fallback(group)),
        *(f"    extents[{at}] = {dim};" for at, dim in enumerate(_output_extents(group))),
        f"    return ({work_of(group)}) / {WORK_A_CYCLE};",
        "}",
        f"static const char *const names_{op.name}[] = {{{names}}};",
        f"static const unsigned char fallback_{op.name}[] = {{{_listed(fallback)}}};",
        f"static const Tensor tensors_{op.name}[] = {{",
        *(_tensor(t, _input_extents(group, t.shape), x in group.constants) for x, t in inputs.items()),
        *(_tensor(group.types[v], "NULL") for v in group.outputs),
        "};\n",
    ])  # fmt: skip


def _row(op: FusedOp) -> str:
    group = op.group
    counts = map(len, (group.inputs, group.outputs, _size_slots(group), _output_extents(group)))
    tables = [f"{table}_{op.name}" for table in ("tensors", "names", "fallback", "sizeof fallback")]
    return f'    {{"{op.name}", variants_{op.name}, measure_{op.name}, {_listed([*counts, *tables])}}},'


def _size_slots(group: Group) -> list[Dim]:
    """What `sizes` holds: the symbols, as a kernel takes them, then the inputs' other run-time extents."""
    extents = (each.expected for each in group.observed if not each.is_element)
    return list(dict.fromkeys([*map(symbol, group.symbols), *extents]))


def _size_checks(group: Group) -> Iterator[str]:
    """Lines that work out the symbols, and give up unless all that was observed follows from them."""
    slots = _size_slots(group)

    def read(each: Observed) -> str:
        if not each.is_element:
            return f"sizes[{slots.index(each.expected)}]"
        element = "int32_t" if group.types[each.value].dtype == "i32" else "int64_t"
        return f"((const {element} *)inputs[{group.inputs.index(each.value)}])[{each.at}]"

    checks = {f"{read(each)} != {each.expected}": None for each in group.observed}
    for one in bindings(group.observed):
        if one.source.expected == symbol(one.symbol):
            del checks[f"{read(one.source)} != {one.symbol}"]
            yield f"const int64_t {one.symbol} = {read(one.source)};"
        else:
            if not isinstance(one.factor, int):
                yield f"if ({one.factor} == 0) return -1;"
            yield f"const int64_t {one.symbol} = ({read(one.source)} - ({one.offset})) / ({one.factor});"
        yield f"if ({one.symbol} < 0) return -1;"
    yield from (f"if ({check}) return -1;" for check in checks)
    yield from (f"sizes[{at}] = {name};" for at, name in enumerate(group.symbols))


def _left_to_fallback(group: Group) -> list[str]:
    """Conditions on the sizes. What a mean, a reshape or a window makes of nothing, the runtime says."""
    conditions = [f"{dim} < 0" for dim in group.needs]
    for node in (node for node in group.nodes if node.kind not in ("pointwise", "layout")):
        shapes = (group.types[value].shape for value in (*node.inputs, *node.outputs) if value)
        conditions += (f"{dim} == 0" for shape in shapes for dim in shape if not isinstance(dim, int))
    return sorted(set(conditions))


def _tensor(tensor: TensorType, extents: str, is_constant: bool = False) -> str:
    fields = [int(DTYPE_CODES[tensor.dtype]), DTYPES[tensor.dtype].itemsize, len(tensor.shape), extents]
    return f"    {{{_listed([*fields, int(is_constant)])}}},"


def _input_extents(group: Group, shape: Shape) -> str:
    extents = [d if isinstance(d, int) else f"SIZE({_size_slots(group).index(d)})" for d in shape]
    return f"(const int64_t[]){{{_listed(extents)}}}" if shape else "NULL"


def _output_extents(group: Group) -> list[Dim]:
    return [dim for value in group.outputs for dim in group.types[value].shape]


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _braced(items: Iterable[object]) -> str:
    return f"{{{_listed(items)}}}"
