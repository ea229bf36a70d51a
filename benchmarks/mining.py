"""How long `fusemine mine` takes on many distinct models, fresh and unchanged, and in how much memory.

Run from the repository root, on Linux: python -m benchmarks.mining [--models N]
It mines a tenth of the models first, to show how the time grows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.made_models import write_varied
from hostutil.cores import usable_cores


def resident_mb(pid):
    """Of a process and all below it. Shared pages count in each."""
    with suppress(OSError, StopIteration):
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        own = int(next(line for line in status if line.startswith("VmRSS")).split()[1]) / 1024
        return own + sum(map(resident_mb, _children(pid)))
    return 0


def _children(pid):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(pid):
                yield stat.parent.name


def mine(models, workspace):
    """The command's result, its seconds, and the most memory that its processes held together."""
    command = [sys.executable, "-m", "fusemine", "mine", models, "--workspace", workspace, "--json"]
    with tempfile.TemporaryFile() as output:
        start, peak_mb = time.monotonic(), 0
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while process.returncode is None:
            peak_mb = max(peak_mb, resident_mb(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.monotonic() - start
        assert process.returncode == 0
        output.seek(0)
        return json.load(output), seconds, peak_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    count, fresh_s = parser.parse_args().models, []
    print(f"{usable_cores()} cores")
    for models in (count // 10, count):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as workspace:
            nodes = write_varied(Path(folder), models)
            fresh, seconds, peak_mb = mine(folder, workspace)
            again, again_s, again_mb = mine(folder, workspace)
        assert fresh == again and fresh["models"] == models
        fresh_s.append(seconds)
        print(
            f"{models:5} models of {nodes:.0f} nodes, {fresh['groups']:,} distinct groups: "
            f"{seconds:.1f} s and {peak_mb:.0f} MB; unchanged, {again_s:.1f} s and {again_mb:.0f} MB"
        )
    print(f"Ten times the models took {fresh_s[1] / fresh_s[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
