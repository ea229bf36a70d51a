"""A group as a C function with explicit vectors.

    int NAME(void *const *buffers, const int64_t *sizes, int64_t part, int64_t parts)

`buffers` holds the group's inputs and then its outputs, each dense, at any alignment; `sizes` holds
its symbols. A call does one of `parts` independent shares. It returns 0, or 1 if memory ran out, or 2 if
an index was out of range. An input that is among the kernel's `packings` is given packed.
Compile with `-ffp-contract=off`: two passes must round the same product in the same way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from kernelgen.cpu.attention.emit import AttentionWriter
from kernelgen.cpu.matmul.emit import ContractionWriter
from kernelgen.cpu.matmul.schedule import Plan, plan_contractions
from kernelgen.cpu.stages import write_checks, write_stages
from kernelgen.cpu.thin_versions import thin_versions
from kernelgen.ir.packing import Packing
from kernelgen.ir.render import Dialect, Writer, describe
from kernelgen.lower.attention import attentions
from kernelgen.lower.group import lower
from opgraph.fusion.group import Group

_HEADERS = ("vectors.h", "memory.h", "math.h")

# fmt: off
_C = Dialect(
    types={"float": "fm_float", "int": "fm_int", "long": "fm_long", "bool": "fm_bool"},
    forms={
        "const.float": "fm_all({})", "const.int": "FM_ALL(fm_int, {})", "const.long": "FM_ALL(fm_long, {})",
        "const.bool": "FM_ALL(fm_bool, -{})", "size": "fm_all({})", "bits": "fm_float_with_bits({})",
        "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}",
        "add.int": "FM_WRAPPING(fm_int, {}, +, {})", "add.long": "FM_WRAPPING(fm_long, {}, +, {})",
        "sub.int": "FM_WRAPPING(fm_int, {}, -, {})", "sub.long": "FM_WRAPPING(fm_long, {}, -, {})",
        "mul.int": "FM_WRAPPING(fm_int, {}, *, {})", "mul.long": "FM_WRAPPING(fm_long, {}, *, {})",
        "abs.int": "FM_PICK({0} < 0, -{0}, {0})", "abs.long": "FM_PICK({0} < 0, -{0}, {0})",
        "min.int": "FM_PICK({0} < {1}, {0}, {1})", "min.long": "FM_PICK({0} < {1}, {0}, {1})",
        "max.int": "FM_PICK({0} > {1}, {0}, {1})", "max.long": "FM_PICK({0} > {1}, {0}, {1})",
        "min.number": "fm_trough({1}, {0})", "max.number": "fm_peak({1}, {0})",
        "lt": "FM_AS(fm_bool, {} < {})", "le": "FM_AS(fm_bool, {} <= {})",
        "eq": "FM_AS(fm_bool, {} == {})", "ne": "FM_AS(fm_bool, {} != {})",
        "and": "{} & {}", "or": "{} | {}", "not": "~{}",
        "where.int": "FM_PICK({}, {}, {})", "where.bool": "FM_PICK({}, {}, {})",
        "where.long": "FM_PICK(FM_AS(fm_long, {}), {}, {})",
        "to_float": "FM_AS(fm_float, {})", "to_float.bool": "FM_AS(fm_float, -{})",
        "to_int": "FM_AS(fm_int, {})", "to_int.bool": "-{}",
        "to_long": "FM_AS(fm_long, {})", "to_long.bool": "FM_AS(fm_long, -{})",
        "to_bool": "FM_AS(fm_bool, {} != 0)",
        "round_u8": "{} & 255", "round_i8": "(({} & 255) ^ 128) - 128",
        "round_f16": "fm_widen_f16(fm_narrow_f16({}))", "round_bf16": "fm_widen_bf16(fm_narrow_bf16({}))",
    },
)
# fmt: on


@dataclass(frozen=True)
class CKernel:
    name: str
    source: str
    """The function alone. It needs `c_prelude` before it, and then its `headers`."""
    headers: tuple[str, ...] = ()
    packings: Mapping[str, Packing] = field(default_factory=dict, compare=False)
    """The constant inputs that the kernel takes packed, by their names in the group."""
    scratch_bytes: int = 0
    """The most that one call allocates, of what does not depend on run-time sizes."""
    definitions: tuple[str, ...] = ()
    """Lines that go between the headers and the function. Kernels of one file share equal ones."""


@lru_cache(maxsize=1024)
def c_kernel(group: Group, lanes: int) -> CKernel:
    """`lanes` is 4, 8 or 16 floats. Any is right on any CPU; the CPU's own width is the fast one."""
    out, name = Writer(_C), f"fm_{group.key}"
    out.lines += describe(group)
    with out.block(f"int {name}(void *const *buffers, const int64_t *sizes, int64_t part, int64_t parts)"):
        for at, value in enumerate(group.inputs + group.outputs):
            qualifier = "const " if value in group.inputs else ""
            out.line(f"{qualifier}fm_{group.types[value].dtype}_element *const {value} = buffers[{at}];")
        for at, size in enumerate(group.symbols):
            out.line(f"const int64_t {size} = sizes[{at}];")
        out.line("int status = 0;")
        plan = _plan(group, lanes)
        bodies = []
        for size, thin in thin_versions(group, plan, lanes):
            with out.block(f"if ({size} == 1)"):
                bodies.append(_write_body(out, thin, _plan(thin, lanes), lanes))
        bodies.append(_write_body(out, group, plan, lanes))
    writers = [writer for body in bodies for writer in body]
    return CKernel(
        name,
        "\n".join(out.lines) + "\n",
        tuple(dict.fromkeys(header for writer in writers for header in writer.headers)),
        plan.packings,
        max((w.scratch_bytes for w in writers if isinstance(w.scratch_bytes, int)), default=0),
        tuple(line for writer in writers for line in writer.definitions),
    )


def _plan(group: Group, lanes: int) -> Plan:
    return plan_contractions(lower(group), lanes, group.constants if group.family == "attention" else ())


def _write_body(
    out: Writer, group: Group, plan: Plan, lanes: int
) -> list[ContractionWriter | AttentionWriter]:
    write_checks(out, lower(group).checks)
    writers: list[ContractionWriter | AttentionWriter] = [
        ContractionWriter(out, one) for one in plan.siblings
    ]
    if group.family == "attention":
        writers += [AttentionWriter(out, one, lanes) for one in attentions(group)]
    for writer in writers:
        writer.write()
    write_stages(out, group, plan.stages, lanes)
    out.line("return status;")
    return writers


def c_prelude(lanes: int) -> str:
    return "\n".join([f"#define FM_LANES {lanes}", *map(_header, _HEADERS)])


def c_source(kernels: Iterable[CKernel], lanes: int) -> str:
    """A file that compiles by itself."""
    distinct = dict.fromkeys(kernels)
    headers = dict.fromkeys(name for kernel in distinct for name in kernel.headers)
    definitions = dict.fromkeys(line for kernel in distinct for line in kernel.definitions)
    sources = (kernel.source for kernel in distinct)
    return "\n".join([c_prelude(lanes), *map(_header, headers), *definitions, *sources])


@cache
def _header(name: str) -> str:
    return (Path(__file__).with_name("include") / name).read_text(encoding="utf-8")
