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
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hostutil.cores import usable_cores
from hostutil.errors import FusemineError
from hostutil.file_cache import FileCache, Kind
from hostutil.run_commands import run_all
from opgraph.fusion.group import digest

# Contraction would round one product differently in two passes of a kernel, and softmax then gives NaN.
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC")
_PORTABLE = ("-march=x86-64", "-mtune=haswell", "-mavx2", "-mfma", "-mf16c")
_IS_X86 = platform.machine() == "x86_64"
_BASELINE = ("-march=x86-64", "-mno-sse3") if _IS_X86 else ()
_LINK = ("-shared", "-lm", "-ldl", "-pthread")
_LANES = {"AVX512VL": 16, "AVX2": 8}
_LIBRARY = Kind("kernel", ".so")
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

    @property
    def lanes(self) -> int:
        """float32 elements in a vector."""
        return next((lanes for macro, lanes in _LANES.items() if macro in self.macros), 4)

    @property
    def key(self) -> str:
        """Tells apart all that can change the code, `-march=native` on two CPUs included."""
        return digest([self.command[1:], self.version, sorted(self.macros)])

    def build(self, sources: Sequence[str], cache_dir: Path, baseline: Sequence[str] = ()) -> Path:
        """One shared library from `sources`, which are compiled side by side. Raises `CompileError`.

        The `baseline` sources are linked in too, compiled so that any CPU of this architecture runs them.
        """

        def compile_and_link(scratch: Path) -> Path:
            files = _written([*sources, *baseline], scratch)
            compiles = [
                [*self.command, *(_BASELINE if at >= len(sources) else ()), "-c", file.name]
                for at, file in enumerate(files)
            ]
            link = [*self.command, *(f"{file.stem}.o" for file in files), "-o", "linked", *_LINK]
            for commands in (compiles, [link]):
                if message := next(filter(None, _complaints(commands, scratch, None)), ""):
                    raise CompileError(message)
            return scratch / "linked"

        key = [self.key, list(sources), list(baseline)]
        return FileCache(cache_dir).get_or_build(_LIBRARY, key, compile_and_link)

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


def find_compiler(portable: bool = False) -> Compiler:
    """`$CC`, or else the first of cc, gcc and clang: for this CPU, or if `portable` for any with AVX2."""
    named = os.environ.get("CC", "").strip()
    try:
        choices = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise FusemineError(f"CC is {named!r}: {str(error).lower()}. Set it as in CC='gcc -O3'.") from None
    for program, *flags in choices:
        if path := shutil.which(program):
            native = "-march=native" if _IS_X86 else "-mcpu=native"
            return _probed(
                (str(Path(path).absolute()), *flags, *_FLAGS, *(_PORTABLE if portable else [native]))
            )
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
