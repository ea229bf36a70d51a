"""Inductor's rules beyond `fusemine evaluate`.

python -m benchmarks.inductor search PROGRAMS... [--threads N] [--backward] [--cache DIR]
    Labels each site of the programs, and times the plan that stores those that gain, beside the starter
    rules and the hand-written one. `data/zoo/programs.py` makes programs of a larger batch, or in bfloat16.
python -m benchmarks.inductor examples
    Runs the programs of docs/results.md.
"""

import argparse
import re
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from fusemine.api.inductor import mean_speedup
from fusemine.workspace.starter_rules import starter_rules
from gpu_profiler.backends.registry import open_device
from gpu_profiler.labels.store import LabelStore
from gpu_profiler.profile import profile
from hostutil.scratch import scratch_folder
from inductor_backend.compare import DEFAULT, compare, hand_written, ruled
from inductor_backend.programs import read_program
from inductor_backend.sites import inlined_samples, samples_in
from inductor_backend.workload import Workload
from opgraph.files.find_models import find_models
from opgraph.fusion.group import digest
from rule_export.exporters.module.load import module_of
from rule_export.exporters.registry import EXPORTERS
from rule_export.exporters.standalone.inductor_hooks import storing

TARGET = "inductor_cpu"
RULES = [rule for rule in starter_rules() if rule.target == TARGET]


def storing_samples(keys):
    return storing(
        lambda graph: [value for value, each in samples_in(graph) if each.key in keys], digest(keys)
    )


def search(options, scratch):
    device, store = open_device(TARGET, options.threads, 0, options.cache or scratch), LabelStore()
    found = {}
    for path in find_models(options.programs):
        samples = inlined_samples(read_program(path, {}), options.backward)
        counts = profile(samples, device, store)
        labels = filter(None, (store.label(device.info, sample.key) for sample in samples))
        keys = sorted({label.sample.key for label in labels if label.verdict == "loss"})
        best = partial(import_module("benchmarks.inductor").storing_samples, keys)  # Not `__main__`'s.
        sides = {"rules": ruled(RULES), "hand-written": hand_written, "single sites": best}
        workload = Workload(path, {}, threads=options.threads, backward=options.backward)
        found[path.stem] = each = compare(workload, sides, options.seconds)
        print(f"{path.stem}: {len(keys)} of {counts.measured} sites gain, and {counts.failures} failed")
        for side in sides:
            kernels, whole = (each.timing(side, in_kernels=part).speedup for part in (True, False))
            errors = f"{each.built[side].error:.1e} against {each.built[DEFAULT].error:.1e}"
            print(f"  {side:<14}kernels {shown(kernels)}, whole {shown(whole)}, error {errors}", flush=True)
    for side in sides:
        kernels, whole = (
            mean_speedup([x.timing(side, in_kernels=part) for x in found.values()]) for part in (1, 0)
        )
        wrong = [name for name, each in found.items() if not each.is_right(side)]
        print(f"mean, {side:<14}kernels {shown(kernels)}, whole {shown(whole)}, wrong on {wrong or 'none'}")


def examples(options, scratch):
    page = (Path(__file__).parents[1] / "docs" / "results.md").read_text()
    section = page.partition("## Rules that Inductor lacks")[2].partition("\n## ")[0]
    sys.modules["rules"] = module_of(EXPORTERS["inductor"]((), RULES).text)
    exec("\n".join(re.findall(r"```py\n(.*?)```", section, re.DOTALL)), {"__name__": __name__})


def shown(speedup):
    return f"{speedup.value:.3f}x ({speedup.low:.3f} to {speedup.high:.3f})"


def main():
    steps = {step.__name__: step for step in (search, examples)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("programs", type=Path, nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--backward", action="store_true", help="time a training step")
    parser.add_argument("--seconds", type=float, default=8, help="for each program's rounds")
    parser.add_argument("--cache", type=Path, help="keeps the sites' kernels for the next run")
    options = parser.parse_intermixed_args()
    if options.step == "search" and not find_models(options.programs):
        parser.error("give .pt2 files, or folders that hold some")
    with scratch_folder() as scratch:
        steps[options.step](options, scratch)


if __name__ == "__main__":
    main()
