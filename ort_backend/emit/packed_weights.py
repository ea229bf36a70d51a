"""The weights that applying makes, packed for a kernel or folded. They are written one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
from onnx import ModelProto, TensorProto

from kernelgen.ir.packing import Packing
from opgraph.files.protos import all_graphs, all_initializers
from opgraph.files.unique_names import defined_names
from opgraph.fusion.conv_fold import Fold
from opgraph.ops.tensors import Array
from ort_backend.load.weights import appended, read_tensor


class NewWeights:
    """The originals stay as they are, so whatever else reads one stays right."""

    def __init__(self, model: ModelProto, data: Path) -> None:
        """`data` holds the model's weights. The new ones go in a file beside it, in place of any earlier."""
        self._path = data.with_name(f"{data.name}.new")
        self._path.unlink(missing_ok=True)
        self._writer = ThreadPoolExecutor(1)
        self._written: dict[str, Future[TensorProto]] = {}
        self._originals = all_initializers(model.graph)
        self._packed: dict[tuple[str, Packing], str] = {}
        self._taken = {name for graph in all_graphs(model.graph) for name in defined_names(graph)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._writer.shutdown(cancel_futures=bool(error))

    @property
    def tensors(self) -> dict[str, TensorProto]:
        """Waits for the thread that packs and writes them while kernels are built."""
        return {name: written.result() for name, written in self._written.items()}

    def packed(self, name: str, packing: Packing) -> str:
        """The name of the packed weight. Kernels that pack a weight alike share it."""
        if (name, packing) not in self._packed:
            self._packed[name, packing] = self._add(f"{name}.packed", lambda: packing.pack(self._read(name)))
        return self._packed[name, packing]

    def folded(self, fold: Fold, values: Mapping[str, str]) -> tuple[str, str] | None:
        """The names of the new weights and bias, or None unless they are finite.

        `values` holds the model's name for each of the group's.
        """
        w, bias = fold.weights({own: self._read(values[own]) for own in fold.group.constants})
        if not (np.isfinite(w).all() and np.isfinite(bias).all()):
            return None
        stem = values[fold.group.outputs[0]]
        return self._add(f"{stem}.weight", lambda: w), self._add(f"{stem}.bias", lambda: bias)

    def _read(self, name: str) -> Array:
        return read_tensor(self._originals[name], self._path.parent)

    def _add(self, hint: str, make: Callable[[], Array]) -> str:
        name = next(name for at in count() if (name := f"{hint}{at or ''}") not in self._taken)
        self._taken.add(name)
        self._written[name] = self._writer.submit(lambda: appended(make(), name, self._path))
        return name
