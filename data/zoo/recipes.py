"""The table of the zoo: one recipe for each file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import models


@dataclass(frozen=True)
class Recipe:
    name: str
    architecture: str
    """Train and test splits are by architecture, so variants of one model share it."""
    kind: Literal["text", "vision", "audio", "small"]
    exporter: Literal["dynamo", "torchscript"]
    opset: int
    model: Callable[[], models.Model]
    symbolic_axes: tuple[str, ...] = ()
    """Names for the leading axes of every input."""
    fold_constants: bool = True
    """Folding is also what merges BatchNorm into the convolution before it."""


RECIPES = (
    Recipe("bert", "bert", "text", "dynamo", 20, models.bert),
    Recipe("bert_torchscript", "bert", "text", "torchscript", 14, models.bert),
    Recipe("bert_dynamic", "bert", "text", "torchscript", 17, models.bert_batched, ("batch", "sequence")),
    Recipe("gpt2", "gpt2", "text", "dynamo", 18, models.gpt2),
    Recipe("gpt2_torchscript", "gpt2", "text", "torchscript", 17, models.gpt2),
    Recipe("llama_prefill", "llama", "text", "dynamo", 18, models.llama_prefill),
    Recipe("llama_prefill_float16", "llama", "text", "dynamo", 20, models.llama_prefill_float16),
    Recipe("llama_decode", "llama", "text", "torchscript", 17, models.llama_decode),
    Recipe("t5", "t5", "text", "torchscript", 15, models.t5),
    Recipe("whisper_encoder", "whisper", "audio", "dynamo", 18, models.whisper_encoder),
    Recipe("vit", "vit", "vision", "dynamo", 20, models.vit),
    Recipe("vit_torchscript", "vit", "vision", "torchscript", 16, models.vit),
    Recipe("swin", "swin", "vision", "dynamo", 18, models.swin),
    Recipe("convnext", "convnext", "vision", "torchscript", 17, models.convnext),
    Recipe("resnet50", "resnet", "vision", "torchscript", 15, models.resnet50, fold_constants=False),
    Recipe("mobilenet_v2", "mobilenet", "vision", "torchscript", 13, models.mobilenet_v2),
    Recipe("efficientnet", "efficientnet", "vision", "dynamo", 19, models.efficientnet),
    Recipe("unet_block", "unet", "vision", "dynamo", 18, models.unet_block),
    Recipe("lstm", "lstm", "small", "dynamo", 18, models.lstm),
    Recipe("dlrm", "dlrm", "small", "torchscript", 16, models.dlrm),
    Recipe("preprocessing", "preprocessing", "small", "dynamo", 19, models.preprocessing),
    # Not dynamo: its optimiser takes an epsilon of 1e-8 for zero, and drops the addition.
    Recipe("adamw", "adamw", "small", "torchscript", 13, models.adamw),
)
