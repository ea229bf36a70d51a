"""Kills commands at random moments with SIGKILL, and checks that nothing finished is lost.

python benchmarks/kills.py [--kills 20] [--seed 0]
"""

import argparse
import json
import os
import pty
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
MODELS = [ROOT / "data" / "zoo" / f"{name}.onnx" for name in ("preprocessing", "lstm", "dlrm")]
ORPHAN_S = 10
ENOUGH_LABELS = 60
PROFILE_S, FIRST_DISCOVERY_S = 7, 14
"""About what they take. A kill comes at a uniform moment within that."""


class Run:
    """A command on a terminal, where it shows each stage as it begins."""

    def __init__(self, workspace, *words, prefix=()):
        self.shown = ""
        terminal, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "fusemine", *map(str, words), "--workspace", workspace, "--json"],
            cwd=ROOT,
            env={**os.environ, "COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=theirs,
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, args=[terminal], daemon=True)
        self._reader.start()

    def _read(self, terminal):
        with suppress(OSError):
            while text := os.read(terminal, 1 << 16):
                self.shown += text.decode(errors="replace")
        os.close(terminal)

    @property
    def stage(self):
        return ["starting", *re.findall(r"([A-Za-z ]+): \[", self.shown.replace("\x1b[K", ""))][-1]

    @property
    def measured(self):
        """How many labels it has told its user of."""
        return int([0, *re.findall(r"labelling: \[[^\r]* (\d+) measured", self.shown)][-1])

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        """The command alone. Gives those of its processes that outlive it."""
        psutil.Process(self.process.pid).suspend()
        left = self.descendants()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        deadline = time.monotonic() + ORPHAN_S
        while (left := list(filter(_is_alive, left))) and time.monotonic() < deadline:
            time.sleep(0.05)
        orphans = [" ".join(process.cmdline()) for process in left]
        for process in left:
            process.kill()
        self._reader.join(ORPHAN_S)
        return orphans

    def finish(self):
        out, _ = self.process.communicate()
        self._reader.join(ORPHAN_S)
        assert self.process.returncode == 0 and "Traceback" not in self.shown, self.shown[-2000:]
        return json.loads(out)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def label_keys(workspace):
    if not (path := Path(workspace, "labels.sqlite")).exists():
        return set()
    with closing(sqlite3.connect(path, timeout=60)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'labels'").fetchall():
            return set()
        return {key for (key,) in database.execute("SELECT sample_key FROM labels")}


def statuses(workspace):
    listed = Run(workspace, "rules", "list").finish()
    assert len({rule["id"] for rule in listed}) == len(listed), "a rule is queued twice"
    return {rule["id"]: rule["status"] for rule in listed}


class Ordeal:
    def __init__(self, workspace, seed):
        self.workspace, self.random = workspace, random.Random(seed)
        self.kills, self.lost_labels, self.orphans = 0, 0, []

    def kill(self, within_s, *words):
        """Gives whether the command was killed; it may have been quicker."""
        before, moment_s = label_keys(self.workspace), self.random.uniform(0, within_s)
        run = Run(self.workspace, *words)
        with suppress(subprocess.TimeoutExpired):
            run.process.wait(moment_s)
            run.finish()
            return False
        self.orphans += run.kill()
        after = label_keys(self.workspace)
        self.kills += 1
        self.lost_labels += len(before - after) + max(0, run.measured - len(after - before))
        print(
            f"{self.kills:3} {words[0]:9} at {moment_s:4.1f} s  {run.stage:20} {len(after)} labels",
            flush=True,
        )
        return True


def timed(workspace, *words):
    started_at = time.monotonic()
    Run(workspace, *words).finish()
    return time.monotonic() - started_at


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    profile = ("profile", *MODELS, "--target", "cpu", "--budget", 5)
    discover = ("discover", *MODELS, "--target", "cpu", "--budget", 3)
    with tempfile.TemporaryDirectory() as workspace:
        ordeal = Ordeal(workspace, options.seed)
        while ordeal.kills < 0.35 * options.kills:
            ordeal.kill(PROFILE_S, *profile)
        while len(label_keys(workspace)) < ENOUGH_LABELS:
            timed(workspace, *profile[:-1], 12)
        while ordeal.kills < 0.6 * options.kills:
            ordeal.kill(FIRST_DISCOVERY_S, *discover)
        discover_s = timed(workspace, *discover)

        first, second, *others = statuses(workspace)
        Run(workspace, "rules", "approve", first).process.communicate()  # A gate may refuse it.
        decide_s = timed(workspace, "rules", "reject", second)
        decided = {rule: status for rule, status in statuses(workspace).items() if status != "pending"}
        while others and ordeal.kills < 0.9 * options.kills:
            if not ordeal.kill(decide_s, "rules", "reject", others[-1]):
                decided[others.pop()] = "rejected"
        while ordeal.kills < options.kills:
            ordeal.kill(discover_s, *discover)

        labels = label_keys(workspace)
        timed(workspace, *discover)
        ordeal.lost_labels += len(labels - label_keys(workspace))
        lost_decisions = len(decided.items() - statuses(workspace).items())
    print(f"{ordeal.kills} kills; the rerun completed")
    print(f"lost: {ordeal.lost_labels} of {len(labels)} labels, {lost_decisions} of {len(decided)} decisions")
    print(f"processes left behind: {ordeal.orphans or 'none'}")
    sys.exit(bool(ordeal.lost_labels or lost_decisions or ordeal.orphans))


if __name__ == "__main__":
    main()
