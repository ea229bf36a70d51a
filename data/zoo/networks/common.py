"""What the builders share: their result, example inputs, and small layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

TOKENS = 128
CLASSES = 1000


@dataclass(frozen=True)
class Model:
    """A module that takes `inputs` by keyword, and returns a mapping from names to tensors."""

    module: nn.Module
    inputs: dict[str, Tensor]
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For the inputs whose free axes differ from the recipe's."""


class Outputs(nn.Module):
    """Names what a module returns, or keeps the named parts if it returns a mapping."""

    def __init__(self, inner: nn.Module, *names: str) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        if isinstance(self.inner, transformers.PreTrainedModel):
            result = self.inner(**inputs)
        else:
            result = self.inner(*inputs.values())
        if isinstance(result, Mapping):
            return {name: result[name] for name in self.names}
        return dict(zip(self.names, result if isinstance(result, tuple) else (result,), strict=True))


def network(module: nn.Module, *outputs: str, **inputs: Tensor) -> Model:
    return Model(Outputs(module, *outputs), inputs)


def stock(class_name: str, **settings: Any) -> nn.Module:
    """A class of `transformers`, with its default configuration but for `settings`."""
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**settings))


def text(vocabulary: int, batch: int = 1) -> dict[str, Tensor]:
    return {
        "input_ids": torch.randint(vocabulary, (batch, TOKENS)),
        "attention_mask": torch.ones(batch, TOKENS, dtype=torch.int64),
    }


def image(side: int = 224, batch: int = 1) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def conv_norm(
    channels_in: int,
    channels_out: int,
    kernel: int = 3,
    stride: int = 1,
    activation: Callable[[], nn.Module] = nn.ReLU,
    groups: int = 1,
    dilation: int = 1,
) -> nn.Module:
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(channels_in, channels_out, kernel, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), activation())


def perceptron(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers = [(nn.Linear(a, b), activation()) for a, b in pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class Gate(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features * super().forward(features)


def split_heads(tokens: Tensor, heads: int, width: int) -> Tensor:
    return tokens.reshape(tokens.shape[0], -1, heads, width // heads).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Takes [batch, heads, tokens, width], and gives the heads side by side."""
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context_width: int | None = None) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(context_width or width, width) for _ in range(2))

    def forward(self, tokens: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        context = tokens if context is None else context
        parts = (self.query(tokens), self.key(context), self.value(context))
        query, key, value = (split_heads(part, self.heads, self.width) for part in parts)
        return self.output(attend(query, key, value, mask))
