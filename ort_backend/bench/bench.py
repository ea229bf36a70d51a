"""Measures a model as users run it: in ONNX Runtime with all its optimisations."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hostutil.errors import FusemineError
from hostutil.scratch import scratch_folder
from hostutil.worker import Crash, isolated
from opgraph.files.read_model import read_model
from opgraph.fusion.families import FAMILIES
from opgraph.onnx_io.importer import import_model
from opgraph.pytorch.pt2_files import onnx_file
from ort_backend.bench.paired_timing import Runner
from ort_backend.check.differences import largest_error, repeatable_outputs
from ort_backend.check.seeded_ops import has_random_ops, seeded
from ort_backend.emit.custom_op_library import op_prefix
from ort_backend.load.optimize import checked_proto, is_loadable, loadable, read_proto
from ort_backend.load.optimize_cache import optimised_structure
from ort_backend.load.resource_limits import limits_to_run
from ort_backend.load.sample_inputs import Unchecked, inputs_of, read_inputs
from ort_backend.load.weights import absent_files, drawn_by_use, gather_weights, save_with_weights
from ort_backend.sessions import Feeds, Level, RuntimeRefusal, open_session, run, run_limit_s, session_options

_MATMUL_OR_CONVOLUTION = re.compile("Mat[Mm]ul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN")
_OURS = tuple(map(op_prefix, FAMILIES))
_CONTROL_FLOW = ("If", "Loop", "Scan")
"""Their time includes that of the ops inside them, which have their own entries."""
_NODE_EVENT = "_kernel_time"
_WARM_RUNS, _PROFILED_RUNS = 2, 3


@dataclass(frozen=True)
class Side:
    model: Path
    library: Path | None
    feeds: Feeds
    threads: int = 1
    level: Level = "all"

    def session(self, profile_prefix: Path | None = None) -> Any:
        options = session_options(self.level, self.threads, self.library)
        # An idle session's threads would spin, and take the cores from the side that is being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_prefix)
        return open_session(self.model, options)

    def runner(self) -> Runner:
        return partial(self.session().run, None, dict(self.feeds))


def with_weights(path: Path, folder: Path, seed: int) -> tuple[Path, bool]:
    """A model that ONNX Runtime loads, in `folder` if it has to be made, and whether weights were drawn.

    Its random ops are seeded, since what they draw may decide how much work a run is.
    """
    model = read_proto(path := onnx_file(path))
    is_drawn = bool(absent_files(model, path.parent))
    if is_loadable(path, model) and not has_random_ops(model):
        return path, False
    model = seeded(model)
    copy, data = folder / "source.onnx", folder / "source.data"
    gather_weights(model, path.parent, data, drawn_by_use(model, seed))
    save_with_weights(model, copy, data, external=False)
    return copy, is_drawn


def max_error(baseline: Side, other: Side) -> float | None:
    """Over the outputs that no random op reaches. None if there is no such output."""
    model = read_proto(baseline.model)
    wanted, got = (run(side.session(), side.feeds, run_limit_s(model)) for side in (baseline, other))
    names = repeatable_outputs(model)
    return largest_error(got, wanted, names) if names else None


def op_times_ms(side: Side) -> dict[str, float]:
    """The time of each op type in a run, longest first."""
    times_us: Counter[str] = Counter()
    for (op, _), time_us in _profile(side).items():
        times_us[op] += time_us
    return {op: time_us / 1e3 for op, time_us in times_us.most_common()}


def node_times_us(path: Path, dims: Mapping[str, int], cache_dir: Path, threads: int = 1) -> dict[str, float]:
    """The time of each node of `optimised_graph`, by name, on seeded weights and inputs."""
    structure = optimised_structure(path, cache_dir)
    with scratch_folder() as folder:
        proto = read_proto(structure)
        model = loadable(structure, proto, folder, drawn_by_use(proto, seed=0))
        try:
            side = Side(model, None, seeded_feeds(structure, dims), threads, "none")
            times_us = isolated(_profile, side, run_limit_s(proto))
        except (RuntimeRefusal, Crash) as error:
            raise FusemineError(f"{path}: ONNX Runtime cannot run it on random inputs: {error}") from error
    return {name: time_us for (_, name), time_us in times_us.items()}


def seeded_feeds(path: Path, dims: Mapping[str, int], given_file: Path | None = None, seed: int = 0) -> Feeds:
    view = read_model(path)
    proto = checked_proto(path, view)
    graph = import_model(view, dims, symbolic=True).graph
    try:
        inputs = inputs_of(proto.graph, graph, read_inputs(given_file, proto.graph) if given_file else None)
    except Unchecked as error:
        raise FusemineError(f"{path}: {error}") from error
    limits_to_run(path, proto, view, inputs.sizes)
    return inputs.feeds(inputs.sizes if given_file else {**inputs.sizes, **dims}, seed)


def _profile(side: Side, limit_s: float | None = None) -> Counter[tuple[str, str]]:
    """Microseconds by op type and node name, from ONNX Runtime's profiler: the least of a few runs."""
    with scratch_folder() as folder:
        session = side.session(folder / "profile")
        for _ in range(_WARM_RUNS + _PROFILED_RUNS):
            run(session, side.feeds, limit_s)
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    runs: list[Counter[tuple[str, str]]] = [Counter()]
    for event in events:  # Each is recorded as it ends.
        if event["name"] == "model_run":
            runs.append(Counter())
        elif event["name"].endswith(_NODE_EVENT) and event["args"]["op_name"] not in _CONTROL_FLOW:
            runs[-1][event["args"]["op_name"], event["name"].removesuffix(_NODE_EVENT)] += event["dur"]
    timed = runs[_WARM_RUNS:-1]
    nodes = dict.fromkeys(node for each in timed for node in each)
    return Counter({node: min(each[node] for each in timed) for node in nodes})


def outside_ms(times_ms: Mapping[str, float], stock_ms: Mapping[str, float] | None = None) -> float:
    """The time outside matmul and convolution, and outside the ops that are built on them.

    A kernel of ours that holds a matmul holds other ops too. Lest their time vanish, such kernels count
    as matmul only as far as they replace time that the stock model, `stock_ms`, spent there.
    """
    inside = {op: ms for op, ms in times_ms.items() if _MATMUL_OR_CONVOLUTION.search(op)}
    ours_ms = sum(ms for op, ms in inside.items() if op.startswith(_OURS))
    vendors_ms = sum(inside.values()) - ours_ms
    stock_inside_ms = sum(ms for op, ms in (stock_ms or {}).items() if _MATMUL_OR_CONVOLUTION.search(op))
    return sum(times_ms.values()) - vendors_ms - min(ours_ms, max(stock_inside_ms - vendors_ms, 0))


def peak_memory_bytes(side: Side) -> int:
    """What loading and running the model adds, at its peak, to a fresh process."""
    return isolated(_peak_memory_bytes, side)


def _peak_memory_bytes(side: Side) -> int:
    before = _status_bytes("VmRSS")
    session = side.session()
    for _ in range(_WARM_RUNS):
        run(session, side.feeds)
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    """`getrusage` would also count the parent's memory."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line.split()[1] for line in lines if line.startswith(field)))
