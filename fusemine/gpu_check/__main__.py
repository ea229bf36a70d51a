"""Tests and measures the CUDA path on a GPU, and labels models for the time left."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fusemine.gpu_check.findings import Finding, failure, refuse_foreign_report, write_report
from fusemine.gpu_check.isolation import Setting, Step, findings_of
from fusemine.gpu_check.steps import STEPS
from fusemine.workspace import shipped
from gpu_profiler.backends.cuda.device import CudaDevice, open_cuda
from gpu_profiler.labels.parquet import export_labels
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder

_STORE_NAME = "labels.sqlite"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fusemine.gpu_check", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=[shipped.ZOO], help="to label (the zoo)")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="for the report and the labels")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU")
    parser.add_argument("--budget", type=float, default=480, metavar="SECONDS", help="for all the steps")
    options = parser.parse_args(arguments)
    if not 0 < options.budget < 1e6:
        parser.error("--budget takes a positive number of seconds")
    if missing := [path for path in options.models if not path.exists()]:
        parser.error(f"{missing[0]}: no such file or folder")
    try:
        with scratch_folder() as cache:
            device = open_cuda(options.device, cache)
            failures = check(device, options.models, options.out, options.budget)
    except (FusemineError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1
    print(f"{failures or 'No'} failure{'s' * (failures != 1)}. The report is {options.out / 'report.md'}")
    return int(failures > 0)


def check(
    device: CudaDevice, models: Sequence[Path], folder: Path, budget_s: float, steps: Sequence[Step] = STEPS
) -> int:
    """Gives the number of failures. The report is written again after each finding."""
    ends_at = time.monotonic() + budget_s
    heading = {"device": str(device.info), **device.versions}
    findings: list[tuple[str, Finding]] = []

    def keep(title: str, finding: Finding) -> None:
        findings.append((title, finding))
        write_report(folder, heading, findings)
        figures = (f"{name}={value:.4g}" for name, value in finding.figures.items())
        print(
            f"{title}: {finding.subject}:", *figures, "FAILED " * finding.failed + finding.remark, flush=True
        )

    refuse_foreign_report(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_report(folder, heading, findings)
    print(f"Checking {device.info} for up to {budget_s:.0f} s", flush=True)
    try:
        for step in steps:
            step_ends_at = min(ends_at, time.monotonic() + step.budget_share * budget_s)
            for finding in findings_of(step, Setting(device, models, folder / _STORE_NAME, step_ends_at)):
                keep(step.title, finding)
    except KeyboardInterrupt:
        keep("Interrupted", failure("Ctrl-C", "the later steps were not run"))
    keep("Labels", _export(folder))
    return sum(finding.failed for _, finding in findings)


def _export(folder: Path) -> Finding:
    """`labels import` reads the store as well as Parquet, so a host without pyarrow loses nothing."""
    path = folder / _STORE_NAME
    try:
        with LabelStore(path) as store:
            count = sum(store.devices().values())
            if find_spec("pyarrow"):
                export_labels(store, folder / "labels.parquet")
                path = folder / "labels.parquet"
    except (FusemineError, ImportError) as error:
        return failure(str(path), error)
    remark = f"on any machine: `fusemine labels import {path}`, `fusemine discover --target cuda --budget 0`"
    return Finding(path.name, {"labels": count}, remark)


if __name__ == "__main__":
    sys.exit(main())
