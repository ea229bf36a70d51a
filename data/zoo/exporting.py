"""A recipe becomes an ONNX model with weights, checked against PyTorch."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from converting import CONVERSIONS, Feeds
from networks.common import Model
from recipes import Recipe
from torch import Tensor, nn

SEED = 0

# The largest error allowed, as a share of the output's largest magnitude.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2}
# Quantising random weights loses much, so a converted model only has to follow the original.
MIN_CORRELATION = 0.9


class Positional(nn.Module):
    """Gives a module the signature that both exporters trace: tensors in, a tuple out."""

    def __init__(self, model: nn.Module, input_names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model(**dict(zip(self.input_names, inputs, strict=True))).values())


def randomise(module: nn.Module) -> None:
    """Make the weights look trained: exporters merge equal tensors and drop additions of zero."""
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(std=1 / math.sqrt(tensor[0].numel()))
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.1)
        else:
            tensor.uniform_(0.8, 1.2)


def free_axes(recipe: Recipe, model: Model) -> dict[str, dict[int, str]]:
    return {
        name: {axis: size for axis, size in enumerate(model.axes.get(name, recipe.symbolic_axes)) if size}
        for name in (model.inputs if recipe.symbolic_axes else ())
    }


def export_with_dynamo(
    recipe: Recipe, module: nn.Module, model: Model, output_names: list[str]
) -> onnx.ModelProto:
    inputs, axes = model.inputs, free_axes(recipe, model)
    program = torch.onnx.export(
        module,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=output_names,
        opset_version=recipe.opset,
        dynamic_shapes=(tuple(axes.values()),) if axes else None,
        optimize=recipe.fold_constants,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def export_with_torchscript(
    recipe: Recipe, module: nn.Module, model: Model, output_names: list[str]
) -> onnx.ModelProto:
    inputs, axes = model.inputs, free_axes(recipe, model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=output_names,
            opset_version=recipe.opset,
            dynamic_axes=axes or None,
            do_constant_folding=recipe.fold_constants,
            dynamo=False,
        )
        return onnx.load(path)


EXPORTERS = {"dynamo": export_with_dynamo, "torchscript": export_with_torchscript}


def run(exported: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def check_correlation(results: list[np.ndarray], expected: dict[str, Tensor]) -> None:
    for (name, tensor), result in zip(expected.items(), results, strict=True):
        if not np.corrcoef(result.ravel(), tensor.numpy().ravel())[0, 1] >= MIN_CORRELATION:
            raise AssertionError(f"The conversion spoils the output '{name}'")


def check_agreement(results: list[np.ndarray], expected: dict[str, Tensor]) -> None:
    for (name, tensor), result in zip(expected.items(), results, strict=True):
        np.testing.assert_allclose(
            result,
            tensor.numpy(),
            rtol=0,
            atol=TOLERANCE[tensor.dtype] * tensor.abs().max().item(),
            equal_nan=False,
            strict=True,
            err_msg=f"ONNX Runtime and PyTorch disagree on the output '{name}'",
        )


@torch.no_grad()
def export(recipe: Recipe) -> onnx.ModelProto:
    torch.manual_seed(SEED)
    model = recipe.model()
    randomise(model.module)
    module = Positional(model.module, list(model.inputs)).eval()
    expected = dict(model.module(**model.inputs))
    exported = EXPORTERS[recipe.exporter](recipe, module, model, list(expected))
    feeds = {name: tensor.numpy() for name, tensor in model.inputs.items()}
    check_agreement(run(exported, feeds), expected)
    if recipe.conversion:
        exported = CONVERSIONS[recipe.conversion](exported, feeds)
        check_correlation(run(exported, feeds), expected)
    return exported
