"""Times generated single-op kernels against ONNX Runtime's own, on one thread, less its call cost.

python benchmarks/single_ops.py [--ops Softmax,Transpose] [--shapes 4] [--verbose]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from gpu_profiler.backends.registry import open_device
from gpu_profiler.measure.measure import Measurement
from gpu_profiler.measure.trial import trial_of
from gpu_profiler.profile import run_trials
from opgraph.files.find_models import find_models
from opgraph.fusion.legality import LIMITS, why_illegal
from opgraph.fusion.partition import Planner
from opgraph.fusion.sample import sample_of
from opgraph.onnx_io.importer import load

ZOO = Path(__file__).parents[1] / "data" / "zoo"
MIN_ELEMENTS = 1 << 16
SLOW = 1.5


def elements(sample):
    return max(tensor.elements for tensor in sample.group.types.values())


def single_ops(wanted):
    """The zoo's distinct single ops that are large enough, by op, the smallest first."""
    found = defaultdict(dict)
    for path in find_models([ZOO]):
        planner = Planner(graph := load(path).graph)
        for at in graph.working_nodes:
            op = graph.nodes[at].op
            if (not wanted or op in wanted) and not why_illegal(planner, [at], LIMITS["cpu"]):
                sample = sample_of(graph, [[at]])
                if elements(sample) >= MIN_ELEMENTS:
                    found[op][sample.key] = sample
    return {op: sorted(found[op].values(), key=lambda s: (elements(s), s.key)) for op in sorted(found)}


def spread(samples, count):
    """The middle one of each of `count` equal stretches."""
    count = min(count, len(samples))
    return [samples[(2 * at + 1) * len(samples) // (2 * count)] for at in range(count)]


def describe(group):
    [node] = group.nodes
    operands = ", ".join(str(group.types[name]) for name in node.inputs if name)
    return f"{node.op}({operands}) {dict(node.attrs) or ''}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ops", type=lambda names: names.split(","), help="only these ops")
    parser.add_argument("--shapes", type=int, default=4, help="for each op")
    parser.add_argument(
        "--verbose", action="store_true", help=f"list every kernel, not only those over {SLOW}x"
    )
    options = parser.parse_args()
    samples = [s for found in single_ops(options.ops).values() for s in spread(found, options.shapes)]
    with tempfile.TemporaryDirectory() as cache_dir:
        device = open_device("cpu", 1, 0, Path(cache_dir))
        outcomes = run_trials([trial_of(sample) for sample in samples], device)
    print(f"{device.info}; {device.versions['compiler']}; {device.versions['runtime']}")
    ratios, listed = defaultdict(list), []
    for sample, outcome in zip(samples, outcomes, strict=True):
        if not isinstance(outcome, Measurement):
            print(f"not timed: {describe(sample.group)}: {outcome}")
            continue
        timing = outcome.timing
        ratios[sample.group.nodes[0].op].append(ratio := 1 / timing.speedup)
        if options.verbose or ratio > SLOW:
            listed.append(
                f"{ratio:6.2f}x {timing.fused_us:9.1f} {timing.unfused_us:9.1f} us  {describe(sample.group)}"
            )
    if not ratios:
        raise SystemExit("no kernel was timed")
    print("our time over ONNX Runtime's: geometric mean, then each shape")
    for op, found in ratios.items():
        print(f"  {op:24} {geometric_mean(found):5.2f}   {' '.join(f'{ratio:.2f}' for ratio in found)}")
    print(
        f"{'every kernel' if options.verbose else f'over {SLOW}x'} (ours, theirs):",
        *listed or ["none"],
        sep="\n  ",
    )
    every = [ratio for found in ratios.values() for ratio in found]
    print(f"geometric mean of {len(every)} kernels: {geometric_mean(every):.3f} (target 1.1 or less)")


if __name__ == "__main__":
    main()
