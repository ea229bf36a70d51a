"""The wall time of `fusemine --help`, beside that of a Python that does nothing. The target is 0.3 s."""

import argparse
import statistics
import subprocess
import sys
import time


def times_s(words: list[str], runs: int) -> list[float]:
    """The first run, which may compile the modules, is left out."""
    found = []
    for _ in range(runs + 1):
        started_at = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        found.append(time.perf_counter() - started_at)
    return found[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    for name, words in {"python": ["-c", ""], "fusemine --help": ["-m", "fusemine", "--help"]}.items():
        found = times_s(words, runs)
        print(f"{name:<16} median {statistics.median(found):.3f} s, slowest of {runs} {max(found):.3f} s")


if __name__ == "__main__":
    main()
