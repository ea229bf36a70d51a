"""Times `mine`, `discover --budget 0` and a default `discover`, each from a cold workspace.

python benchmarks/discover.py [--only mine|stored|default] [--keep WORKSPACE] [--seed N]

Memory is the peak, sampled from /proc, of the command and all its child processes together.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from gpu_profiler.backends.registry import open_device

ZOO = Path(__file__).parents[1] / "data" / "zoo"
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
FIGURES = ("samples", "wins", "ties", "losses", "failures", "auc", "candidates", "coverage", "speedup")
RUNS = {
    "mine": (["mine", ZOO, LIGHT], ("models", "skipped", "groups"), "none skipped, 30 s"),
    "stored": (["discover", "--target", "cpu", "--budget", "0"], FIGURES, "60 s"),
    "default": (["discover", "--target", "cpu"], FIGURES, "2,000 labels, 480 s, 4 GB"),
}


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants, any of which may end meanwhile."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        own = sum(1024 * int(line.split()[1]) for line in status if line.startswith("VmRSS"))
        listed = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(resident_bytes(int(child)) for file in listed for child in file.read_text().split())
    return 0


def run(name: str, workspace: Path, seed: int) -> None:
    arguments, figures, wanted = RUNS[name]
    command = [sys.executable, "-m", "fusemine", *arguments, "--json", "--workspace", workspace]
    command += ["--seed", str(seed)] if arguments[0] == "discover" else []
    started, peak_bytes = time.monotonic(), 0
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, resident_bytes(process.pid))
            time.sleep(0.25)
        if process.returncode:
            sys.exit(f"{name} failed")
        output.seek(0)
        result = json.load(output)
    print(f"{name}: {time.monotonic() - started:.0f} s, {peak_bytes / 1e9:.2f} GB (wanted: {wanted})")
    print("  " + ", ".join(f"{figure} {result[figure]}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, action="append")
    parser.add_argument("--keep", type=Path, help="a new folder that keeps the default run's workspace")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(open_device("cpu", 1, 0, Path(scratch)).info, flush=True)
        for name in arguments.only or RUNS:
            kept = arguments.keep if name == "default" else None
            run(name, kept or Path(scratch, name), arguments.seed)


if __name__ == "__main__":
    main()
