"""Runs a command on a terminal, kills it, and reads what it left in the workspace."""

import json
import os
import pty
import re
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.fusemine.running import ROOT

MODELS = [ROOT / "data" / "zoo" / f"{name}.onnx" for name in ("preprocessing", "lstm", "dlrm")]
ORPHAN_S = 10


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
