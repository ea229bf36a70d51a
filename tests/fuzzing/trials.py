"""Takes damaged files as far as the commands do without a compiler, in a child that may crash or hang."""

import faulthandler
import random
import re
import shutil
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import onnx

from discovery.mining.mine import mine
from featurize.features import features_of
from fusemine.api.plan import plan_for
from fusemine.approval.rules_in_use import RulesInUse
from fusemine.workspace import shipped
from hostutil.errors import FusemineError
from hostutil.worker import Crash, started
from kernelgen.ir.loop_nest import Unsupported
from opgraph.files.read_model import read_model
from opgraph.fusion.group import cut
from opgraph.onnx_io.importer import import_model, load
from ort_backend.emit.custom_op_library import fused_op
from ort_backend.load.load_model import load_model
from ort_backend.load.optimize_model import optimise_model
from ort_backend.load.ort_optimizer import load_in_idle_child
from rule_export.language.diagnostics import RuleError
from rule_export.language.parser import parse_rules
from rule_export.language.printer import format_rules
from rule_export.lint.check import check_file, load_rules
from tests.fuzzing.damage import damaged_bytes, damaged_structure, damaged_words
from tests.opgraph.onnx_runs import CASES, ROOT

HANG_S = 60
MOST_BYTES = 1 << 30
"""No seed is over 1 MB, or needs a tenth of this."""
_CAUGHT = re.compile("mining it (failed|ran out of memory)")
"""The miner turns a fault into a message, so that it costs only one model. It is a fault all the same."""


def seed_models(zoo=()):
    models = [onnx.parser.parse_model(case.read_text()) for case in CASES]
    return models + [onnx.load(shipped.ZOO / f"{name}.onnx", load_external_data=False) for name in zoo]


def seed_rules():
    examples = re.findall(r"```rules\n(.*?)```", (ROOT / "docs" / "rules.md").read_text(), re.DOTALL)
    starters = [rule for file in sorted(shipped.RULES.glob("*.rules")) for rule in load_rules(file)]
    patterns = re.findall(r"^\| `([^`]*\([^`]*\))`", (ROOT / "docs" / "rules.md").read_text(), re.MULTILINE)
    return [
        *examples,
        *(format_rules(starters[at : at + 2]) for at in range(0, len(starters), 4)),
        *(f"rule a for cpu {{ pattern {pattern} guard ops > 1 rewrite fuse }}" for pattern in patterns),
    ]


def damaged_file(seed, models, rules):
    """A suffix and the file's bytes. A third are rule files."""
    rng = random.Random(seed)
    if rng.random() < 1 / 3:
        text = rng.choice(rules)
        return ".rules", damaged_bytes(text.encode(), rng) if rng.random() < 0.3 else damaged_words(
            text, rng, True
        )
    model, choice = rng.choice(models), rng.random()
    if choice < 0.65:
        return ".onnx", damaged_structure(model, rng)
    if choice < 0.85:
        return ".onnx", damaged_bytes(model.SerializeToString(), rng)
    text = onnx.printer.to_text(model)
    return ".onnxtxt", damaged_bytes(text.encode(), rng) if choice < 0.9 else damaged_words(text, rng, False)


def fuzz(files, folder):
    """How many of each sort were taken and refused, and the faults by file. Those files stay in `folder`."""
    outcomes, faults, attempt = Counter(), {}, None
    with ExitStack() as child:
        for name, (suffix, data) in files:
            path = folder / str(name) / f"damaged{suffix}"
            path.parent.mkdir()
            path.write_bytes(data)
            for _ in range(2):  # A busy machine can look like a hang, once.
                attempt = attempt or child.enter_context(started(partial(partial, _attempt)))
                try:
                    outcome = attempt(path)
                    break
                except Crash as crash:
                    outcome, attempt = str(crash), None
            if outcome in ("taken", "refused"):
                outcomes[suffix, outcome] += 1
                shutil.rmtree(path.parent)
            else:
                faults[path], attempt = outcome, None
                child.close()
    return outcomes, faults


def _attempt(path):
    faulthandler.dump_traceback_later(HANG_S, exit=True)
    outcome = "taken"
    steps = (_check_rules,) if path.suffix == ".rules" else (_mine, _explain, _prepare)
    try:
        for step in steps:
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                try:
                    step(path, Path(scratch))
                except FusemineError as error:
                    assert not _CAUGHT.search(str(error))
                    assert path.name in str(error), "the message names no file"
                    outcome = "refused" if step is steps[0] else outcome
    except Exception:
        return traceback.format_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return outcome if peak_bytes < MOST_BYTES else f"it took {peak_bytes >> 20} MiB"


def _mine(path, scratch):
    mining = mine([path], cache_dir=scratch, jobs=0)
    assert not [note for note in mining.notes if _CAUGHT.search(note)]
    for mined in mining.merges:
        dict(features_of(mined.sample))


def _explain(path, _):
    graph = import_model(read_model(path), symbolic=True).graph
    plan_for(graph, _starter_rules())
    for group in plan_for(graph, None).groups[:4]:
        with suppress(Unsupported):
            fused_op(cut(graph, group.nodes).group, lanes=8)


def _prepare(path, scratch):
    never_running = SimpleNamespace(load=load_in_idle_child, running_sizes=lambda m: (m.inputs.sizes, {}))
    for level in ("none", "all"):
        optimised = optimise_model(load_model(path, level, {}), scratch / f"{level}.data", never_running)
        plan_for(optimised.graph, _starter_rules())


def _check_rules(path, _):
    report = check_file(path)
    if report.errors:
        raise RuleError(report.errors)
    printed = parse_rules(format_rules(report.rules).encode().decode())
    assert [rule.id for rule in printed] == [rule.id for rule in report.rules]
    for graph in _graphs():
        plan_for(graph, RulesInUse(report.rules, (), ""))


@cache
def _starter_rules():
    return RulesInUse(tuple(load_rules(shipped.RULES / "cpu.rules")), (), "")


@cache
def _graphs():
    return [load(case).graph for case in CASES[::4]]
