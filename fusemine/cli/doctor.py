"""`doctor`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusemine.terminal import console
from hostutil.errors import FusemineError


def doctor(folder: Path) -> Iterator[dict[str, Any]]:
    """Check the compiler, the CUDA driver, CuPy and the workspace, and say how to mend each."""
    from fusemine.api.doctor import FAULT, checkup

    checks = []
    for check in checkup(folder):
        checks.append(check)
        first, *rest = [*check.found.splitlines(), *([f"To mend: {check.remedy}"] if check.remedy else [])]
        console.say("\n".join([f"{check.name:<11}{check.status:<8}{first}", *(" " * 19 + x for x in rest)]))
    faults = [check.name for check in checks if check.status == FAULT]
    yield {"ok": not faults, "checks": [asdict(check) for check in checks]}
    if faults:
        raise FusemineError(f"{console.count(len(faults), 'fault')}: {', '.join(faults)}")
