"""The parts of image generators: denoisers, and the decoder of latents."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.common import Attention, Model, Residual, attend, network, perceptron, split_heads


def _sinusoids(timestep: Tensor) -> Tensor:
    angles = timestep[:, None] * torch.exp(torch.arange(128) * (-9.21 / 128))
    return torch.cat([angles.cos(), angles.sin()], 1)


def _modulated(tokens: Tensor, width: int, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(tokens, (width,), eps=1e-6) * (1 + scale) + shift


def _feed_forward(width: int) -> nn.Module:
    return perceptron(width, 4 * width, width, activation=partial(nn.GELU, "tanh"))


class CrossAttentionBlock(nn.Module):
    """Stable Diffusion's spatial transformer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, 8), Attention(width, 8, 768)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, features: Tensor, prompt: Tensor) -> Tensor:
        tokens = self.enter(features).flatten(2).transpose(1, 2)
        tokens = tokens + self.own(self.norms[0](tokens))
        tokens = tokens + self.cross(self.norms[1](tokens), prompt)
        value, gate = self.up(self.norms[2](tokens)).chunk(2, 2)
        tokens = tokens + self.down(value * functional.gelu(gate))
        return features + self.leave(tokens.transpose(1, 2).reshape(features.shape))


def unet_attention() -> Model:
    inputs = {"features": torch.randn(2, 640, 16, 16), "prompt": torch.randn(2, 77, 768)}
    return network(CrossAttentionBlock(640), "attended", **inputs)


class DiffusionTransformer(nn.Module):
    """DiT-S/2 with one block."""

    WIDTH = 384

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.patches, self.positions = nn.Conv2d(4, width, 2, 2), nn.Parameter(torch.empty(256, width))
        self.condition = perceptron(256, width, width, 8 * width, activation=nn.SiLU)
        self.attention, self.mixer, self.head = (
            Attention(width, 6),
            _feed_forward(width),
            nn.Linear(width, 16),
        )

    def forward(self, latent: Tensor, timestep: Tensor) -> Tensor:
        tokens = self.patches(latent).flatten(2).transpose(1, 2) + self.positions
        terms = self.condition(_sinusoids(timestep))[:, None].split(self.WIDTH, 2)
        tokens = tokens + terms[2] * self.attention(_modulated(tokens, self.WIDTH, *terms[:2]))
        tokens = tokens + terms[5] * self.mixer(_modulated(tokens, self.WIDTH, *terms[3:5]))
        patches = self.head(_modulated(tokens, self.WIDTH, *terms[6:])).reshape(-1, 16, 16, 2, 2, 4)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, 4, 32, 32)


def dit() -> Model:
    inputs = {"latent": torch.randn(2, 4, 32, 32), "timestep": torch.tensor([5.0, 9.0])}
    return network(DiffusionTransformer(), "noise", **inputs)


class SingleStreamBlock(nn.Module):
    """Flux's: the prompt and the image share one attention, with normalised and rotated queries and keys."""

    WIDTH, HEADS = 768, 6

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.condition = perceptron(256, width, 3 * width, activation=nn.SiLU)
        self.up, self.down = nn.Linear(width, 7 * width), nn.Linear(5 * width, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width // self.HEADS, 1e-6) for _ in range(2))

    def forward(self, picture: Tensor, prompt: Tensor, timestep: Tensor, rotation: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            pairs = heads.unflatten(3, (-1, 1, 2))
            return (rotation[..., 0] * pairs[..., 0] + rotation[..., 1] * pairs[..., 1]).flatten(3)

        width, tokens = self.WIDTH, torch.cat([prompt, picture], 1)
        shift, scale, gate = self.condition(_sinusoids(timestep))[:, None].split(width, 2)
        *parts, inner = self.up(_modulated(tokens, width, shift, scale)).split([width] * 3 + [4 * width], 2)
        query, key, value = (split_heads(part, self.HEADS, width) for part in parts)
        attended = attend(rotated(self.norms[0](query)), rotated(self.norms[1](key)), value)
        return tokens + gate * self.down(torch.cat([attended, functional.gelu(inner, approximate="tanh")], 2))


def flux() -> Model:
    inputs = {"picture": torch.randn(1, 256, 768), "prompt": torch.randn(1, 64, 768)}
    inputs |= {"timestep": torch.tensor([5.0]), "rotation": torch.randn(320, 64, 2, 2)}
    return network(SingleStreamBlock(), "tokens", **inputs)


def vae_decoder() -> Model:
    def stage(a: int, b: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, a, 1e-6), nn.SiLU(), nn.Conv2d(a, b, 3, padding=1)]

    module = nn.Sequential(
        nn.Conv2d(4, 256, 3, padding=1),
        Residual(*stage(256, 256), *stage(256, 256)),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(256, 128, 3, padding=1),
        Residual(*stage(128, 128), *stage(128, 128)),
        *stage(128, 3),
    )
    return network(module, "picture", latent=torch.randn(1, 4, 32, 32))
