"""A group's buffers in an arena, with poisoned outputs and guard zones that show a stray write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpu_profiler.measure.device import KernelFault, Memory
from gpu_profiler.measure.trial import GUARD_BYTES, Slot
from opgraph.fusion.group import Group
from opgraph.ops.tensors import DTYPES, Array, TensorType

POISON = 0xFF
"""NaN in every float type, and no bool. It also surrounds the inputs, so that a stray read shows."""
_FENCE = 0xA5
"""Surrounds all else. It differs from the poison, which a stray read could carry into a stray write."""


@dataclass(frozen=True)
class HostMemory:
    memory: Array
    """Flat bytes."""

    def write(self, offset: int, data: Array) -> None:
        self.memory[offset : offset + data.size] = data

    def fill(self, offset: int, nbytes: int, byte: int) -> None:
        self.memory[offset : offset + nbytes] = byte

    def read(self, offset: int, nbytes: int) -> Array:
        return self.memory[offset : offset + nbytes]

    def array(self, offset: int, tensor: TensorType) -> Array:
        return self.read(offset, tensor.nbytes).view(DTYPES[tensor.dtype]).reshape(tensor.extents)

    def pointers(self, offsets: Sequence[int]) -> list[int]:
        return [self.memory.ctypes.data + offset for offset in offsets]


class GuardedBuffers:
    def __init__(self, arena: Memory, group: Group, slots: Sequence[Slot], inputs: Sequence[Array]) -> None:
        """`slots` holds `inputs`, then the static group's outputs, then any others."""
        self._arena, self._group, self._slots = arena, group, slots
        self._inputs = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in inputs]
        self._guards = [
            (at, offset, POISON if at < len(inputs) else _FENCE)
            for at, slot in enumerate(slots)
            for offset in (slot.offset - GUARD_BYTES, slot.offset + slot.nbytes)
        ]
        for slot, data in zip(slots, self._inputs, strict=False):
            arena.write(slot.offset, data)
        for _, offset, byte in self._guards:
            arena.fill(offset, GUARD_BYTES, byte)

    def poison(self) -> None:
        for slot in self._slots[len(self._inputs) :]:
            self._arena.fill(slot.offset, slot.nbytes, POISON)

    def outputs(self) -> list[Array]:
        """Valid until the arena next changes. Raises `KernelFault` if anything else was written."""
        for at, offset, byte in self._guards:
            if (self._arena.read(offset, GUARD_BYTES) != byte).any():
                raise KernelFault("mismatch", f"it wrote outside buffer {at}")
        for at, (slot, data) in enumerate(zip(self._slots, self._inputs, strict=False)):
            if not _equal(self._arena.read(slot.offset, slot.nbytes), data):
                raise KernelFault("mismatch", f"it wrote to input {at}")
        tensors = (self._group.types[name] for name in self._group.outputs)
        return [
            self._arena.read(slot.offset, slot.nbytes).view(DTYPES[tensor.dtype]).reshape(tensor.extents)
            for tensor, slot in zip(tensors, self._slots[len(self._inputs) :], strict=False)
        ]


def _equal(a: Array, b: Array) -> bool:
    """Of flat bytes. A large table is compared several times faster in words."""
    whole = a.size // 8 * 8
    in_words = np.array_equal(a[:whole].view(np.uint64), b[:whole].view(np.uint64))
    return in_words and np.array_equal(a[whole:], b[whole:])
