"""Longer runs of what the tests sample: killed commands and damaged files."""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.common import command_line
from tests.fusemine.killing import MODELS, Run, label_keys, statuses
from tests.fuzzing.trials import damaged_file, fuzz, seed_models, seed_rules
from tests.node_cases import as_arrays, node_cases, with_constants

app = command_line(__doc__)

ENOUGH_LABELS = 60
PROFILE_S, FIRST_DISCOVERY_S = 7, 14
"""About what they take. A kill comes at a uniform moment within that."""
SEED_MODELS = ("preprocessing", "lstm", "unet_block")
LARGEST_SEED_BYTES, MOST_SEED_NODES = 1 << 16, 20


class Killer:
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


@app.command("kills")
def kill_commands(kills: int = 20, seed: int = 0):
    """Kills commands at random moments with SIGKILL, and checks that nothing finished is lost."""
    profile = ("profile", *MODELS, "--target", "cpu", "--budget", 5)
    discover = ("discover", *MODELS, "--target", "cpu", "--budget", 3)
    with tempfile.TemporaryDirectory() as workspace:
        killer = Killer(workspace, seed)
        while killer.kills < 0.35 * kills:
            killer.kill(PROFILE_S, *profile)
        while len(label_keys(workspace)) < ENOUGH_LABELS:
            timed(workspace, *profile[:-1], 12)
        while killer.kills < 0.6 * kills:
            killer.kill(FIRST_DISCOVERY_S, *discover)
        discover_s = timed(workspace, *discover)

        first, second, *others = statuses(workspace)
        Run(workspace, "rules", "approve", first).process.communicate()  # A gate may refuse it.
        decide_s = timed(workspace, "rules", "reject", second)
        decided = {rule: status for rule, status in statuses(workspace).items() if status != "pending"}
        while others and killer.kills < 0.9 * kills:
            if not killer.kill(decide_s, "rules", "reject", others[-1]):
                decided[others.pop()] = "rejected"
        while killer.kills < kills:
            killer.kill(discover_s, *discover)

        labels = label_keys(workspace)
        timed(workspace, *discover)
        killer.lost_labels += len(labels - label_keys(workspace))
        lost_decisions = len(decided.items() - statuses(workspace).items())
    print(f"{killer.kills} kills; the rerun completed")
    print(f"lost: {killer.lost_labels} of {len(labels)} labels, {lost_decisions} of {len(decided)} decisions")
    print(f"processes left behind: {killer.orphans or 'none'}")
    sys.exit(bool(killer.lost_labels or lost_decisions or killer.orphans))


def node_case_models() -> list:
    """With their parameters as constants, so that those are read, and get damaged."""
    models = []
    for case in node_cases():
        given = as_arrays(case.data_sets[0][0]) or []
        feeds = dict(zip((value.name for value in case.model.graph.input), given, strict=False))
        models.append(with_constants(case.model, feeds, list(feeds)[1:]))
    return [m for m in models if m.ByteSize() < LARGEST_SEED_BYTES and len(m.graph.node) < MOST_SEED_NODES]


@app.command("fuzz")
def fuzz_files(count: int = 2000, first_seed: int = 0):
    """Sends damaged models and rule files through mining, planning, code generation and the optimiser.

    A fault is a traceback, a crash, a minute without an answer, a gigabyte of memory, or an error that names
    no file. The seeds are the test cases, small zoo models, ONNX's node cases, and the rules that we ship or
    document.
    """
    own, cases, rules = seed_models(SEED_MODELS), node_case_models(), seed_rules()
    seeds = range(first_seed, first_seed + count)
    folder, started = Path(tempfile.mkdtemp(prefix="fuzz-")), time.monotonic()
    files = ((seed, damaged_file(seed, cases if seed % 2 else own, rules)) for seed in seeds)
    outcomes, faults = fuzz(files, folder)
    for path, fault in faults.items():
        print(f"{path}\n{fault}\n")
    for (suffix, outcome), number in sorted(outcomes.items()):
        print(f"{number:6,} {suffix} {outcome}")
    print(f"{len(faults)} faults in {count:,} damaged files, in {time.monotonic() - started:.0f} s")
    if not faults:
        shutil.rmtree(folder)
    sys.exit(bool(faults))


if __name__ == "__main__":
    app()
