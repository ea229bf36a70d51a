"""Rebuild the zoo's graphs: all of them, or those named. Prints each one's row for README.md."""

import argparse
import logging
import os
import warnings
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")  # Read by the imports below.

import onnx
import stripping
import torch
from exporting import export
from recipes import RECIPES, Recipe

MAX_WEIGHTS_MB = 500


def weights_mb(graph: onnx.GraphProto) -> float:
    return sum(map(stripping.size_bytes, graph.initializer)) / 1e6


def build(recipe: Recipe) -> onnx.ModelProto:
    model = export(recipe)
    stripping.lift_constants(model.graph)
    onnx.checker.check_model(model)
    if (size_mb := weights_mb(model.graph)) >= MAX_WEIGHTS_MB:
        raise SystemExit(
            f"{recipe.name}: {size_mb:.0f} MB of weights, and the limit is {MAX_WEIGHTS_MB}; cut its depth"
        )
    stripping.drop_weights(model.graph, f"{recipe.name}.weights")
    stripping.drop_notes(model)
    model.graph.name = recipe.name
    onnx.helper.set_model_props(
        model,
        {
            "fusemine.architecture": recipe.architecture,
            "fusemine.kind": recipe.kind,
            "fusemine.exporter": recipe.tools,
        },
    )
    return model


def table_row(recipe: Recipe, graph: onnx.GraphProto) -> str:
    shapes = dict.fromkeys(
        "x".join(dim.dim_param or str(dim.dim_value) for dim in value.type.tensor_type.shape.dim)
        for value in graph.input
    )
    cells = (
        f"`{recipe.name}`",
        recipe.architecture,
        recipe.tools,
        recipe.opset,
        ", ".join(shapes),
        len(graph.node),
        round(weights_mb(graph)),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    recipes = {recipe.name: recipe for recipe in RECIPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(recipes))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent, metavar="DIR")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in recipes]:
        parser.error(f"no recipe for {', '.join(unknown)}; choose from {', '.join(recipes)}")

    # Folded constants must not depend on how a sum was shared among threads.
    torch.set_num_threads(1)
    # Tracing warns at every branch on a shape. The comparison with PyTorch is the check that counts.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or recipes:
        model = build(recipes[name])
        (arguments.output / f"{name}.onnx").write_bytes(model.SerializeToString(deterministic=True))
        print(table_row(recipes[name], model.graph), flush=True)


if __name__ == "__main__":
    main()
