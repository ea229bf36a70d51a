"""Times each group where it runs, against the ops that it replaces, with ONNX Runtime's profiler.

So a group meets the model's own values, sizes and caches, in the body of a Loop as anywhere else.
"""

from __future__ import annotations

import json
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from gpu_profiler.measure.noise import CoreWatch
from opgraph.files.protos import all_nodes
from ort_backend.bench.bench import Side
from ort_backend.measure.workloads import Workload
from ort_backend.sessions import run

Shapes = Sequence[Sequence[int]]

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
_MOST_EVENTS = 30_000
"""Of one side. Each takes the profiler a kilobyte or two."""
_EVENT = re.compile(rb'"dur" *:(\d+),.*?"name" *: *"(?:model_run|(\d+)_kernel_time)"')
_INPUT_SHAPES = re.compile(rb'"input_type_shape" *: *(\[.*?\}\]|\[\])')


@dataclass(frozen=True)
class Profile:
    """Of one side on one workload. A node goes by the name of its first result."""

    total_us: float
    """Of the quickest run."""
    rounds_us: Sequence[Mapping[str, int]]
    input_shapes: Mapping[str, Shapes]

    def times_us(self, results: Collection[str]) -> list[int]:
        """Of those nodes together, in each round."""
        return [sum(times.get(name, 0) for name in results) for times in self.rounds_us]


def numbered(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """A copy whose nodes are named by number, and the first result of each."""
    copy, results = ModelProto(), list[str]()
    copy.CopyFrom(model)
    for node in all_nodes(copy):
        node.name = str(len(results))
        results.append(node.output[0] if node.output else "")
    return copy, results


def profile_pairs(
    sides: Sequence[tuple[Side, Sequence[str]]], workloads: Sequence[Workload], seconds: float, folder: Path
) -> tuple[list[list[Profile | None]], float]:
    """For each side, which is `numbered`, a profile of each workload. Then how busy the machine was.

    None stands for a workload that the profiler had no room left for.
    """
    sessions = [side.session(folder / f"side{at}") for at, (side, _) in enumerate(sides)]
    affordable = _MOST_EVENTS // (len(workloads) * len(sides[0][1]))
    most, counts, watch = max(min(affordable, _MOST_ROUNDS), _LEAST_ROUNDS), [], CoreWatch()
    for workload in workloads:
        deadline, runs = time.monotonic() + seconds / len(workloads), 0
        while runs <= _LEAST_ROUNDS or (runs <= most and time.monotonic() < deadline):
            for session in sessions[:: -1 if runs % 2 else 1]:
                run(session, workload.feeds)
            runs += 1
        counts.append(runs)
    disturbance = watch.disturbance()
    files = [Path(session.end_profiling()) for session in sessions]
    pairs = zip(files, sides, strict=True)
    return [list(_profiles(file, results, counts)) for file, (_, results) in pairs], disturbance


def _profiles(file: Path, results: Sequence[str], counts: Sequence[int]) -> Iterator[Profile | None]:
    """The first run on a workload only allocates its memory."""
    runs = _runs(file, results)
    for count in counts:
        own = [each for _, each in zip(range(count), runs, strict=False)]
        totals_us, rounds_us = [each[0] for each in own[1:]], [each[1] for each in own[1:]]
        yield Profile(max(min(totals_us), 1), rounds_us, _shapes(own[0][2])) if len(own) == count else None


def _runs(file: Path, results: Sequence[str]) -> Iterator[tuple[int, Counter[str], dict[str, bytes]]]:
    """Each event is a line, written as it ends. Parsing them all as JSON would take longer than the runs."""
    times_us: Counter[str] = Counter()
    lines: dict[str, bytes] = {}
    with file.open("rb") as opened:
        for line in opened:
            if not (event := _EVENT.search(line)):
                continue
            if event[2] is None:
                yield int(event[1]), times_us, lines
                times_us, lines = Counter(), {}
            elif (at := int(event[2])) < len(results):
                times_us[results[at]] += int(event[1])
                lines[results[at]] = line


def _shapes(lines: Mapping[str, bytes]) -> dict[str, Shapes]:
    found = ((name, _INPUT_SHAPES.search(line)) for name, line in lines.items())
    return {
        name: [shape for typed in json.loads(listed[1]) for shape in typed.values()]
        for name, listed in found
        if listed
    }
