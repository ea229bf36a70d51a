"""Sides that run inside an ONNX Runtime session, where its own ops and our kernels can take turns.

Both kinds work on the arena's buffers and on the session's threads. The clock is inside the session
too (`session_timer.c`), so a call into the runtime costs neither side anything.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from gpu_profiler.backends.cpu.cache_cooling import Cooling
from gpu_profiler.backends.cpu.calls import BoundCall, c_array, fault_of
from gpu_profiler.backends.cpu.ort_ops import plain_options, session_of, vendor_ops
from gpu_profiler.labels.label import VENDOR_KERNEL
from gpu_profiler.measure.device import VendorCall
from gpu_profiler.measure.guarded_buffers import HostMemory
from kernelgen.ir.loop_nest import Unsupported

_DOMAIN = "fusemine.timer"
_DONE = ctypes.c_int64()
_MOST_RUNS = 3
"""In one burst. Entering the session takes far longer than a short pass does."""


class _Stop(ctypes.Structure):
    _fields_ = (
        ("calls", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("count", "starts_clock", "reads_clock", "inputs", "outputs")),
    )


class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_int64))


class _Pass(ctypes.Structure):
    _fields_ = (
        ("stops", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("sweep", _Span),
        ("warm", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("warm_count", "reached", "status")),
        *((name, ctypes.c_double) for name in ("elapsed_us", "started_us")),
    )


@dataclass(frozen=True)
class Setting:
    """What the sides of one trial have in common."""

    library: Path
    threads: int
    cooling: Cooling | None
    copies: int
    """Timed passes in one run of the session. If there are several, an untimed one goes first."""
    as_nodes: bool = False
    """Each kernel is a node of its own, and pays for that and for its tensors as in an applied model."""


class BoundVendorCall:
    info = VENDOR_KERNEL

    def __init__(self, call: VendorCall, memory: HostMemory) -> None:
        group = call.group
        offsets = dict(zip((*group.inputs, *group.outputs), call.offsets, strict=True))
        self.ops = vendor_ops(group, {x: memory.array(offsets[x], group.types[x]) for x in group.constants})
        self.addresses = dict(zip(offsets, memory.pointers(call.offsets), strict=True))


@dataclass
class _PlannedStop:
    starts_clock: bool = False
    reads_clock: bool = False
    calls: list[BoundCall] = field(default_factory=list)
    inputs: int = 0
    outputs: int = 0


class _Program:
    """A model whose nodes run in the order in which they are listed, and what each of its stops does."""

    def __init__(self, calls: Sequence[BoundCall | BoundVendorCall | None], setting: Setting) -> None:
        """None is an empty call: a node that does nothing, between two stops like a vendor's op."""
        self.model = ModelProto(ir_version=10)
        self.model.graph.name = "timed"
        self.stops: list[_PlannedStop] = []
        self.addresses = {"done": ctypes.addressof(_DONE)}
        self._opsets = {"": 21, _DOMAIN: 1}
        self._dummies: dict[str, None] = {}
        self._as_nodes, self._is_timed = setting.as_nodes, False
        if setting.copies > 1:
            self._add_stop(_PlannedStop())
            self._add_pass(calls)
        self._add_stop(_PlannedStop(starts_clock=True))
        self._is_timed = True
        for _ in range(setting.copies):
            self._add_pass(calls)
        self._last_stop().reads_clock = True
        graph = self.model.graph
        graph.initializer.extend(
            helper.make_tensor(name, TensorProto.FLOAT, [1], [0]) for name in self._dummies
        )
        # A model must have an output, even if kernels do all its work.
        graph.node.append(helper.make_node("Constant", [], ["done"], value_int=1))
        graph.output.append(helper.make_tensor_value_info("done", TensorProto.INT64, []))
        self.model.opset_import.extend(helper.make_opsetid(*opset) for opset in self._opsets.items())

    def _add_pass(self, calls: Iterable[BoundCall | BoundVendorCall | None]) -> None:
        for call in calls:
            if isinstance(call, BoundVendorCall):
                self._add_vendor_call(call)
            elif call is None:
                self._add_stop(_PlannedStop())
                self._add_stop(_PlannedStop())
            elif self._as_nodes:
                self._add_stop(
                    _PlannedStop(False, False, [call], len(call.group.inputs), len(call.group.outputs))
                )
            else:
                self._last_stop().calls.append(call)

    def _add_stop(self, stop: _PlannedStop) -> None:
        inputs = [f"x{at}" for at in range(stop.inputs)]
        outputs = [f"stop{len(self.stops)}.{at}" for at in range(stop.outputs or 1)]
        self._dummies |= dict.fromkeys(inputs)
        self.model.graph.node.append(helper.make_node("Stop", inputs, outputs, domain=_DOMAIN))
        self.stops.append(stop)

    def _last_stop(self) -> _PlannedStop:
        """One that no node follows yet."""
        if self.model.graph.node[-1].domain != _DOMAIN or self.stops[-1].outputs:
            self._add_stop(_PlannedStop())
        return self.stops[-1]

    def _add_vendor_call(self, call: BoundVendorCall) -> None:
        prefix, graph, source = f"{len(self.model.graph.node)}/", self.model.graph, call.ops.model.graph
        for opset in call.ops.model.opset_import:
            self._opsets[opset.domain] = max(opset.version, self._opsets.get(opset.domain, 0))
        for name in ("input", "output", "initializer"):
            for item in getattr(source, name):
                getattr(graph, name).append(item)
                getattr(graph, name)[-1].name = prefix + item.name
        self.addresses |= {prefix + name: address for name, address in call.addresses.items()}
        for nodes in (call.ops.entering, call.ops.working, call.ops.leaving):
            is_paused = bool(nodes) and self._is_timed and nodes is not call.ops.working
            if is_paused:
                self._last_stop().reads_clock = True
            graph.node.extend(_prefixed(node, prefix) for node in nodes)
            if is_paused:
                self._add_stop(_PlannedStop(starts_clock=True))
        if not self._as_nodes:
            self._last_stop()


class SessionSide:
    def __init__(self, calls: Sequence[BoundCall | BoundVendorCall | None], setting: Setting) -> None:
        """Raises `Unsupported`."""
        self.kernels = [call.info for call in calls if call]
        self._setting = setting
        program = _Program(calls, setting)
        options = plain_options(setting.threads)
        options.register_custom_ops_library(str(setting.library))
        # Among nodes of equal priority the first goes first, and no data tells it when a stop is due.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # Its threads spin between its nodes, as in a model, and never beside the other side.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = session_of(program.model, options)
        self._binding = self._session.io_binding()
        for value in program.model.graph.input:
            self._binding.bind_input(*_bound(value, program.addresses[value.name]))
        for value in program.model.graph.output:
            self._binding.bind_output(*_bound(value, program.addresses[value.name]))
        self._planned = program.stops
        self._calls = [c_array(stop.calls) for stop in program.stops]
        self._stops = (_Stop * len(program.stops))()
        for at, (stop, array) in enumerate(zip(program.stops, self._calls, strict=True)):
            self._stops[at] = _Stop(
                ctypes.addressof(array),
                len(array),
                stop.starts_clock,
                stop.reads_clock,
                stop.inputs,
                stop.outputs,
            )
        cooling = setting.cooling or Cooling((0, 0), ())
        self._warm = (_Span * len(cooling.warm))(*(_Span(*span) for span in cooling.warm))
        self._fresh = _Pass(
            ctypes.addressof(self._stops),
            setting.threads,
            cooling.sweep,
            ctypes.addressof(self._warm),
            len(self._warm),
        )
        self._pass = _Pass.in_dll(ctypes.CDLL(str(setting.library)), "fusemine_pass")

    def time_us(self, repeats: int) -> float:
        runs = 1 if self._setting.cooling else min(math.ceil(repeats / self._setting.copies), _MOST_RUNS)
        return sum(self._run_us() for _ in range(runs)) / (runs * self._setting.copies)

    def _run_us(self) -> float:
        ctypes.pointer(self._pass)[0] = self._fresh
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise Unsupported(f"ONNX Runtime does not run this op: {error}") from error
        if self._pass.status:
            raise fault_of(self._pass.status)
        return float(self._pass.elapsed_us)


def _prefixed(node: NodeProto, prefix: str) -> NodeProto:
    inputs, outputs = ([name and prefix + name for name in side] for side in (node.input, node.output))
    renamed = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    renamed.attribute.extend(node.attribute)
    return renamed


def _bound(value: ValueInfoProto, address: int) -> tuple[str, str, int, int, list[int], int]:
    tensor = value.type.tensor_type
    return value.name, "cpu", 0, tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim], address
