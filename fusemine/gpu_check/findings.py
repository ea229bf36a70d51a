"""What the steps find, and the report that holds it."""

from __future__ import annotations

import json
import textwrap
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path

from hostutil.atomic_files import write_atomically
from hostutil.errors import FusemineError

_TITLE = "# fusemine gpu-check"
REPORT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    subject: str
    figures: Mapping[str, float] = field(default_factory=dict)
    """Each name ends in its unit."""
    remark: str = ""
    failed: bool = False
    details: str = ""
    """Of a failure, all that is known."""


def failure(subject: str, error: BaseException | str) -> Finding:
    details = error if isinstance(error, str) else "".join(traceback.format_exception(error))
    return Finding(subject, remark=described(error), failed=True, details=details)


def described(error: BaseException | str) -> str:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:400]


def write_report(folder: Path, heading: Mapping[str, str], findings: Sequence[tuple[str, Finding]]) -> None:
    """Writes report.md and report.json. Each finding comes with its step's title."""
    lines = [_TITLE, "", *(f"- {name}: {value}" for name, value in heading.items())]
    for step, own in groupby(findings, key=lambda pair: pair[0]):
        lines += ["", f"## {step}", "", *_table([finding for _, finding in own])]
    for step, finding in {step: x for step, x in reversed(findings) if x.details}.items():
        title = f"## The first failure of {step}: {finding.subject}"
        lines += ["", title, "", textwrap.indent(finding.details.rstrip(), "    ")]
    rows = [{"step": step, **asdict(finding)} for step, finding in findings]
    data = json.dumps({"version": REPORT_VERSION, **heading, "findings": rows}, indent=1)
    for name, text in (("report.md", "\n".join(lines)), ("report.json", data)):
        write_atomically(folder / name, text + "\n")


def _table(findings: Sequence[Finding]) -> list[str]:
    names = list(dict.fromkeys(name for finding in findings for name in finding.figures))
    rows = [["", *names, "remark"], ["---"] * (len(names) + 2)]
    for finding in findings:
        figures = (
            f"{round(finding.figures[name], 2):g}" if name in finding.figures else "" for name in names
        )
        rows.append([finding.subject, *figures, "FAILED: " * finding.failed + finding.remark])
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]


def refuse_foreign_report(folder: Path) -> None:
    """The user names only the folder, so a file in it is replaced only if it is an earlier report."""
    for name, start in (("report.md", _TITLE), ("report.json", '{\n "version": ')):
        if (path := folder / name).exists() and not path.read_bytes().startswith(start.encode()):
            raise FusemineError(f"{path}: is not a report of gpu-check; move it, or give another --out")
