"""Rebuild the PyTorch programs in ../programs from the zoo's recipes: all of them, or those named."""

import argparse
import logging
import os
import warnings
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")  # Read by the imports below.

import torch
from exporting import SEED, Positional
from recipes import RECIPES, Recipe

from opgraph.pytorch.weightless import weightless_bytes

FOLDERS = {
    "mined": """
        adamw arcface bert bloom conformer convnext dac deberta deepseek din dit flux gat gemma3 gpt2 levit
        llama_decode llama_prefill lstm mamba2 mobilenet_v3 nnunet patchtst preprocessing swin t5 unet_block
        vocos whisper_encoder xvector bert_bfloat16 convnext_bfloat16 llama_prefill_bfloat16
        mobilenet_v3_bfloat16 t5_bfloat16
    """,
    "held_out": """
        convbert densenet fastspeech2 focalnet gpt_neox lfm2 mobilevit modernbert moonshine mpnet ssdlite
        timesformer
    """,
}
"""No architecture is in both."""
HALF = "_bfloat16"
"""Any name may end in this."""


def program_bytes(recipe: Recipe, batch: int, dtype: torch.dtype) -> bytes:
    torch.manual_seed(SEED)
    model = recipe.model()
    inputs = (torch.cat([x.to(dtype) if x.is_floating_point() else x] * batch) for x in model.inputs.values())
    with torch.no_grad():
        module = Positional(model.module, list(model.inputs)).eval().to(dtype)
        program = torch.export.export(module, tuple(inputs))
    return weightless_bytes(program)


def main() -> None:
    folders = {name: folder for folder, names in FOLDERS.items() for name in names.split()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(folders))
    parser.add_argument("--output", type=Path, metavar="DIR", help="in place of the shipped folders")
    parser.add_argument("--batch", type=int, default=1, help="how many times over to take the inputs")
    options = parser.parse_args()
    names = options.names or list(folders)
    if unknown := [name for name in names if name.removesuffix(HALF) not in folders]:
        parser.error(f"no program {', '.join(unknown)}; choose from {', '.join(folders)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    recipes = {recipe.name: recipe for recipe in RECIPES}
    for name in names:
        plain = name.removesuffix(HALF)
        folder = options.output or Path(__file__).parents[1] / "programs" / folders[plain]
        folder.mkdir(parents=True, exist_ok=True)
        dtype = torch.float32 if name == plain else torch.bfloat16
        size = (folder / f"{name}.pt2").write_bytes(program_bytes(recipes[plain], options.batch, dtype))
        print(name, f"{size:,} bytes", flush=True)


if __name__ == "__main__":
    main()
