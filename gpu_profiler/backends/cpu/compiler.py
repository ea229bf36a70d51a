"""The system's C compiler, and libraries built with it into a cache that is addressed by content."""

from __future__ import annotations

import errno
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from hostutil.file_cache import FileCache, Kind
from hostutil.run_commands import run_all
from opgraph.fusion.group import digest

# Contraction would round one product differently in two passes of a kernel, and softmax then gives NaN.
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC")
_IS_X86 = platform.machine() == "x86_64"
_NATIVE = "-march=native" if _IS_X86 else "-mcpu=native"
_BASELINE = ("-march=x86-64", "-mno-sse3")
_AVX2 = ("avx2", "fma", "f16c")
ISAS = {
    "sse2": ("generic", ()),
    "avx2": ("haswell", _AVX2),
    "avx512": ("skylake-avx512", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
}
"""The instruction sets of a portable library, least first: the CPU to tune for, and the extensions."""
_LINK = ("-shared", "-lm", "-ldl", "-pthread")
_LANES = {"AVX512VL": 16, "AVX2": 8}
_LIBRARY = Kind("kernel", ".so")
_OBJECT = Kind("kernel", ".o")
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
_INSTALL = "Install one (Debian, Ubuntu: `apt install build-essential`; Fedora: `dnf install gcc`)"


class CompileError(FusemineError):
    """The compiler refused a source. The message holds what it said."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    """The program and its flags."""
    version: str
    macros: frozenset[str]
    """What it defines as 1, without the underscores: `AVX2`, `FMA` and so on tell the instructions in use."""
    isa: str = "native"
    """Or one of `ISAS`."""

    @property
    def lanes(self) -> int:
        """float32 elements in a vector."""
        return next((lanes for macro, lanes in _LANES.items() if macro in self.macros), 4)

    @property
    def key(self) -> str:
        """Tells apart all that can change the code, `-march=native` on two CPUs included."""
        return digest([self.command[1:], self.version, sorted(self.macros)])

    @property
    def baseline(self) -> Compiler:
        """Any CPU of this architecture runs its code."""
        return self.for_isa("sse2") if _IS_X86 else self

    def for_isa(self, isa: str) -> Compiler:
        tuning, extensions = ISAS[isa]
        flags = (*_BASELINE, f"-mtune={tuning}", *(f"-m{extension}" for extension in extensions))
        if not extensions and "clang" not in self.macros:
            flags += ("-fno-tree-ter",)  # Or GCC spills a matmul's sums, which costs a third of its speed.
        ours = max(at for at, flag in enumerate(self.command) if flag in (_NATIVE, _BASELINE[0]))
        return replace(_probed((*self.command[:ours], *flags)), isa=isa)

    def build(self, sources: Sequence[str], cache_dir: Path, others: Sequence[Unit] = ()) -> Path:
        """One shared library from `sources` and `others`, compiled side by side. Raises `CompileError`."""
        units, files = [*((self, source) for source in sources), *others], FileCache(cache_dir)
        keys = [[compiler.key, source] for compiler, source in units]

        def compile_and_link(scratch: Path) -> Path:
            objects = _objects(units, files, scratch)
            link = [*self.command, *map(str, objects), "-o", "linked", *_LINK]
            if message := _complaints([link], scratch, None)[0]:
                raise CompileError(message)
            return scratch / "linked"

        return files.get_or_build(_LIBRARY, keys, compile_and_link)

    def build_each(
        self, sources: Sequence[str], cache_dir: Path, timeout_s: float | None = None
    ) -> list[Path | CompileError]:
        """A library for each source, built on all cores. Raises `TimeoutError`."""
        libraries = FileCache(cache_dir)
        results: dict[str, Path | CompileError] = {
            source: found for source in sources if (found := libraries.get(_LIBRARY, [self.key, source]))
        }
        missing = [source for source in sources if source not in results]
        with libraries.scratch(_LIBRARY) as scratch:
            files = _written(missing, scratch)
            commands = [[*self.command, f.name, "-o", f"{f.stem}.so", *_LINK] for f in files]
            messages = _complaints(commands, scratch, timeout_s)
            for source, file, message in zip(missing, files, messages, strict=True):
                if message:
                    results[source] = CompileError(message)
                else:
                    results[source] = libraries.publish(_LIBRARY, [self.key, source], file.with_suffix(".so"))
        return [results[source] for source in sources]


Unit = tuple[Compiler, str]
"""A source file, and what compiles it."""


def find_compiler(portable: bool = False) -> Compiler:
    """`$CC`, or else the first of cc, gcc and clang: for this CPU, or if `portable` for its best ISA."""
    if portable:
        if not _IS_X86:
            raise FusemineError(f"--portable is for x86-64, and this machine is {platform.machine()}")
        native = find_compiler()
        fitting = [isa for isa, (_, needs) in ISAS.items() if native.macros.issuperset(map(str.upper, needs))]
        return native.for_isa(fitting[-1])
    named = os.environ.get("CC", "").strip()
    try:
        choices = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise FusemineError(f"CC is {named!r}: {str(error).lower()}. Set it as in CC='gcc -O3'.") from None
    for program, *flags in choices:
        if path := shutil.which(program):
            return _probed((str(Path(path).absolute()), *flags, *_FLAGS, _NATIVE))
    missing = f"CC names '{named}', which is not a program" if named else "no C compiler was found"
    raise FusemineError(f"{missing}. {_INSTALL}, or set CC to GCC or Clang.")


@cache
def inlined(path: Path) -> str:
    """A C file of this project, with the project's headers in place of their `#include` lines."""
    include = re.compile(r'^#include "(.*)"$', re.MULTILINE)
    return include.sub(lambda found: inlined(path.parent / found[1]), path.read_text())


@cache
def _probed(command: tuple[str, ...]) -> Compiler:
    probe = subprocess.run(
        [*command, "-dM", "-E", "-x", "c", os.devnull], capture_output=True, text=True, errors="replace"
    )
    version = re.search(r'#define __VERSION__ "(.*)"', probe.stdout)
    if probe.returncode or not version:
        said = probe.stderr.strip() or "it is neither GCC nor Clang"
        raise FusemineError(f"the C compiler {command[0]} does not work: {said}\n{_INSTALL}, or set CC.")
    macros = frozenset(re.findall(r"#define __(\w+)__ 1$", probe.stdout, re.MULTILINE))
    return Compiler(command, version[1] if "clang" in macros else f"GCC {version[1]}", macros)


def _objects(units: Sequence[Unit], files: FileCache, scratch: Path) -> list[Path]:
    """Each is cached by itself, so a library that shares units with an earlier one compiles only the rest."""
    found = {unit: files.get(_OBJECT, [unit[0].key, unit[1]]) for unit in units}
    missing = sorted((unit for unit in found if not found[unit]), key=lambda unit: -len(unit[1]))
    # An object holds its source's name, which may not depend on what else is missing.
    names = [digest([compiler.key, source]) for compiler, source in missing]
    for name, (_, source) in zip(names, missing, strict=True):
        (scratch / f"{name}.c").write_text(source)
    commands = [[*unit[0].command, "-c", f"{name}.c"] for name, unit in zip(names, missing, strict=True)]
    if message := next(filter(None, _complaints(commands, scratch, None)), ""):
        raise CompileError(message)
    for name, (compiler, source) in zip(names, missing, strict=True):
        found[compiler, source] = files.publish(_OBJECT, [compiler.key, source], scratch / f"{name}.o")
    return list(filter(None, found.values()))


def _written(sources: Sequence[str], scratch: Path) -> list[Path]:
    files = [scratch / f"unit{at}.c" for at in range(len(sources))]
    for file, source in zip(files, sources, strict=True):
        file.write_text(source)
    return files


def _complaints(commands: Sequence[Sequence[str]], scratch: Path, timeout_s: float | None) -> list[str]:
    """What each command said if it failed, or else "". A full disk is no fault of a source, and raises."""
    complaints = []
    for done in run_all(commands, scratch, usable_cores(), timeout_s):
        said = done.stdout.decode(errors="replace")
        if done.returncode and (cause := _NO_ROOM.search(said)):
            raise OSError(errno.ENOSPC, cause[0])
        complaints.append(f"the C compiler failed:\n{said[:2000]}" if done.returncode else "")
    return complaints
