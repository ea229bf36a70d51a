"""What the commands print. Everything goes out as plain text, because names come from models."""

from __future__ import annotations

import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from fusemine.workspace.workspace import Workspace

_STDOUT, _STDERR = 1, 2


def printable(text: str) -> str:
    """`text` with escapes in place of the characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    """Print a command's result."""
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Print a remark or a warning, on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. A heading that starts with ">" aligns its column to the right."""
    lines = [[heading.removeprefix(">") for heading in columns]]
    lines += [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    pads = [str.rjust if heading.startswith(">") else str.ljust for heading in columns]
    for line in lines:
        cells = (pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        say("  ".join(cells).rstrip())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_sizes(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def size_notes(given: Iterable[str], used: Container[str], defaulted: Mapping[str, int]) -> list[str]:
    """What to say of each `--dim` that names nothing, and of the dimensions that had none."""
    notes = [f"There is no dimension {name!r}, so its --dim is unused." for name in given if name not in used]
    if defaulted:
        notes.append(f"Took the default sizes {format_sizes(defaulted)}; --dim NAME=N gives others.")
    return notes


def command_line(workspace: Workspace, *words: object) -> str:
    """A command that works as pasted: it starts fusemine as this run did, in the same workspace."""
    program, on_path = Path(sys.argv[0]), shutil.which("fusemine")
    if program.name != "fusemine":
        start = [sys.executable, "-m", "fusemine"]
    else:
        start = ["fusemine" if on_path and program.samefile(on_path) else sys.argv[0]]
    named = [] if workspace.is_default else ["--workspace", str(workspace.root)]
    return shlex.join([*start, *map(str, words), *named])


@contextmanager
def json_output() -> Iterator[Callable[[Any], None]]:
    """Yields the only way to standard output. All else goes to standard error, from C and children too."""
    sys.stdout.flush()
    with os.fdopen(os.dup(_STDOUT), "w") as output:
        os.dup2(_STDERR, _STDOUT)
        # Descriptor 1 is not put back: C's buffers and exit handlers write after the command has ended.
        with redirect_stdout(sys.stderr):
            yield lambda value: print(json.dumps(_strict(value), indent=2), file=output, flush=True)


def _strict(value: Any) -> Any:
    """`value` in JSON's own types. JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
