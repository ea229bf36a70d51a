"""Shows for what share of the time this core's other hyperthread is busy, which the system may not know.

python benchmarks/shared_core.py [--seconds 10]

A loop of no-ops slows down when it shares the core's front end, and a chain of multiplies does not. So
their ratio tells sharing from a change of clock speed. A core that is shared all the time looks free.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from pathlib import Path

from gpu_profiler.backends.cpu.compiler import find_compiler

SHARED = 1.2
SOURCE = r"""
#include <time.h>

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

double wide_over_narrow(void) {
    double wide_ns = 1e18, narrow_ns = 1e18;
    for (int burst = 0; burst < 3; burst++) {
        unsigned long x = 3;
        double start = now_ns();
        for (int at = 0; at < 1000; at++) __asm__ volatile(".rept 64\nnop\n.endr");
        double middle = now_ns();
        for (int at = 0; at < 3000; at++) { x *= x; __asm__ volatile("" : "+r"(x)); }
        double end = now_ns();
        if (middle - start < wide_ns) wide_ns = middle - start;
        if (end - middle < narrow_ns) narrow_ns = end - middle;
    }
    return wide_ns / narrow_ns;
}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_dir:
        canary = ctypes.CDLL(find_compiler().build([SOURCE], Path(cache_dir))).wide_over_narrow
    canary.restype = ctypes.c_double
    ratios, deadline = [], time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        ratios.append(canary())
    alone = statistics.quantiles(ratios, n=1000)[0]
    slowed = [ratio / alone for ratio in ratios if ratio > SHARED * alone]
    print(f"the core was shared in {len(slowed) / len(ratios):.0%} of {len(ratios):,} looks")
    if slowed:
        print(f"the no-ops then took {statistics.median(slowed):.2f} times as long")


if __name__ == "__main__":
    main()
