"""Tests the CUDA path on a GPU, and measures all that `discover` and `evaluate` need on another machine."""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fusemine.gpu_check.findings import Finding, failure, refuse_foreign_report, write_report
from fusemine.gpu_check.isolation import Setting, Step, findings_of
from fusemine.gpu_check.steps import STEPS
from fusemine.workspace import shipped
from fusemine.workspace.workspace import Workspace
from gpu_profiler.backends.cuda.device import CudaDevice
from gpu_profiler.backends.cuda.open_device import open_cuda
from gpu_profiler.labels.parquet import export_labels
from gpu_profiler.labels.store import LabelStore
from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder
from rule_export.language.ast import Rule


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fusemine.gpu_check", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=[shipped.ZOO], help="to label (the zoo)")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a workspace, and the report")
    parser.add_argument(
        "--rules", type=Path, metavar="FILE", help="rules whose plans to time too; needs lark"
    )
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU")
    parser.add_argument("--budget", type=float, default=570, metavar="SECONDS", help="for all the steps")
    options = parser.parse_args(arguments)
    options.out = options.out.expanduser()
    if not 0 < options.budget < 1e6:
        parser.error("--budget takes a positive number of seconds")
    if missing := [path for path in (*options.models, options.rules) if path and not path.exists()]:
        parser.error(f"{missing[0]}: no such file or folder")
    try:
        rules = _rules_in(options.rules) if options.rules else []
        with scratch_folder() as cache:
            device = open_cuda(options.device, cache)
            failures = check(device, options.models, options.out, options.budget, rules=rules)
    except (FusemineError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 1
    print(f"{failures or 'No'} failure{'s' * (failures != 1)}. The report is {options.out / 'report.md'}")
    return int(failures > 0)


def _rules_in(path: Path) -> list[Rule]:
    from rule_export.lint.check import load_rules

    if not find_spec("lark"):
        raise FusemineError(f"{path}: reading rules needs lark: pip install lark, or leave out --rules")
    return list(load_rules(path))


def check(
    device: CudaDevice,
    models: Sequence[Path],
    folder: Path,
    budget_s: float,
    steps: Sequence[Step] = STEPS,
    rules: Sequence[Rule] = (),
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
            step_ends_at = ends_at - (1 - step.budget_share) * (ends_at - time.monotonic())
            for finding in findings_of(step, Setting(device, models, folder, step_ends_at, rules)):
                keep(step.title, finding)
    except KeyboardInterrupt:
        keep("Interrupted", failure("Ctrl-C", "the later steps were not run"))
    keep("Labels", _export(folder))
    return sum(finding.failed for _, finding in findings)


def _export(folder: Path) -> Finding:
    """`labels import` reads the store as well as Parquet, so a host without pyarrow loses nothing."""
    path = Workspace.at(folder).labels
    try:
        with LabelStore(path) as store:
            count = sum(store.devices().values())
            if find_spec("pyarrow"):
                export_labels(store, folder / "labels.parquet")
                path = folder / "labels.parquet"
    except (FusemineError, ImportError) as error:
        return failure(str(path), error)
    options = f"--workspace {shlex.quote(str(folder))} --target cuda --budget 0"
    remark = f"on any machine: `fusemine discover {options}`, and `fusemine evaluate {options}`"
    return Finding(path.name, {"labels": count}, remark)


if __name__ == "__main__":
    sys.exit(main())
