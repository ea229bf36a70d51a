"""PyTorch models that are objects in the caller's process: modules and exported programs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from hostutil.errors import FusemineError, ModelError
from hostutil.scratch import scratch_folder
from opgraph.pytorch.pt2_files import called, exporter_versions


class TorchModel(Protocol):
    """An `nn.Module` or an `ExportedProgram`, for a type checker that may lack PyTorch."""

    def named_parameters(self) -> Any: ...


def is_torch_model(model: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram))


@contextmanager
def as_file(model: object, example_inputs: Any, dynamic_shapes: Any) -> Iterator[tuple[Path, Path | None]]:
    """A path as it is, or an object's ONNX export and an .npz file of its example inputs.

    `example_inputs` are positional, or by name in a mapping. Errors call an object by its class.
    """
    name = type(model).__name__
    _check(model, example_inputs, dynamic_shapes)
    if isinstance(model, str | os.PathLike):
        yield Path(model), None
        return
    with scratch_folder() as folder, called(name, target := folder / f"{name}.onnx"):
        try:
            program = _export(model, example_inputs, dynamic_shapes, target)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from error.__cause__
        yield target, _saved_inputs(program, folder / "inputs.npz")


def as_program(model: object, example_inputs: Any, dynamic_shapes: Any) -> bytes:
    """An object as a .pt2 file without its parameters. The arguments are those of `as_file`."""
    _check(model, example_inputs, dynamic_shapes)
    import torch

    from opgraph.pytorch.export import failing_as
    from opgraph.pytorch.weightless import weightless_bytes

    with failing_as(f"{type(model).__name__}: PyTorch cannot export it"):
        if isinstance(model, torch.nn.Module):
            model = torch.export.export(model, *_arguments(example_inputs), dynamic_shapes=dynamic_shapes)
        return weightless_bytes(model)


def _check(model: object, example_inputs: Any, dynamic_shapes: Any) -> None:
    name = type(model).__name__
    is_module = is_torch_model(model) and isinstance(model, sys.modules["torch"].nn.Module)
    if not is_module and (example_inputs is not None or dynamic_shapes is not None):
        raise FusemineError("example_inputs and dynamic_shapes are only for a torch.nn.Module")
    if not (is_torch_model(model) or isinstance(model, str | os.PathLike)):
        raise FusemineError(f"a model is a path, a torch.nn.Module or an ExportedProgram, and not a {name}")
    if is_module and example_inputs is None:
        raise FusemineError(f"{name}: a module is exported by running it; give example_inputs")


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any] | None]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), None


def _export(model: object, example_inputs: Any, dynamic_shapes: Any, target: Path) -> Any:
    exporter_versions()
    from opgraph.pytorch.export import export_onnx

    args, kwargs = _arguments(example_inputs)
    return export_onnx(model, target, *args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)


def _saved_inputs(program: Any, file: Path) -> Path | None:
    import numpy as np
    import torch
    from torch.export.graph_signature import ConstantArgument, InputKind

    if not program.example_inputs:
        return None
    arguments = [s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
    values = torch.utils._pytree.tree_leaves(program.example_inputs)
    try:
        arrays = {
            argument.name: torch.as_tensor(value).detach().clone().numpy(force=True)
            for argument, value in zip(arguments, values, strict=True)
            if not isinstance(argument, ConstantArgument)
        }
        np.savez(file, **arrays)
    except (TypeError, ValueError, RuntimeError):  # NumPy lacks the type, say. Then inputs are made up.
        return None
    # The export takes a complex number as a pair of floats.
    return None if any(array.dtype.kind == "c" for array in arrays.values()) else file
