"""The zoo's models that `transformers` has no class for."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    """The residual block of a diffusion model, shifted per channel by the time embedding."""

    def __init__(self, channels_in: int, channels_out: int, time_width: int) -> None:
        super().__init__()
        self.first = self._stage(channels_in, channels_out)
        self.time = nn.Linear(time_width, channels_out)
        self.second = self._stage(channels_out, channels_out)
        self.shortcut = (
            nn.Identity() if channels_in == channels_out else nn.Conv2d(channels_in, channels_out, 1)
        )

    @staticmethod
    def _stage(channels_in: int, channels_out: int) -> nn.Module:
        return nn.Sequential(
            nn.GroupNorm(32, channels_in), nn.SiLU(), nn.Conv2d(channels_in, channels_out, 3, padding=1)
        )

    def forward(self, features: Tensor, time: Tensor) -> Tensor:
        hidden = self.first(features) + self.time(functional.silu(time))[:, :, None, None]
        result: Tensor = self.shortcut(features) + self.second(hidden)
        return result


class UNetBlock(nn.Module):
    """One level of a latent diffusion U-Net: down, across, up, and the skip connection."""

    def __init__(self, latent_channels: int, width: int) -> None:
        super().__init__()
        time_width = 4 * width
        self.frequencies = 10000.0 ** -(torch.arange(width // 2) / (width // 2))
        self.time = nn.Sequential(nn.Linear(width, time_width), nn.SiLU(), nn.Linear(time_width, time_width))
        self.stem = nn.Conv2d(latent_channels, width, 3, padding=1)
        self.encode = ResidualBlock(width, width, time_width)
        self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.middle = ResidualBlock(width, 2 * width, time_width)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2 * width, 2 * width, 3, padding=1))
        self.decode = ResidualBlock(3 * width, width, time_width)
        self.head = nn.Sequential(
            nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, latent_channels, 3, padding=1)
        )

    def forward(self, latent: Tensor, timestep: Tensor) -> dict[str, Tensor]:
        angles = timestep[:, None].float() * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], dim=1))
        skip = self.encode(self.stem(latent), time)
        coarse = self.middle(self.down(skip), time)
        joined = torch.cat([self.up(coarse), skip], dim=1)
        return {"noise": self.head(self.decode(joined, time))}


class UnrolledLstm(nn.Module):
    """One LSTM layer with the cell arithmetic spelled out for every step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width)

    def forward(self, steps: Tensor, hidden: Tensor, cell: Tensor) -> dict[str, Tensor]:
        history = []
        for step in steps.unbind():
            gates = self.from_input(step) + self.from_hidden(hidden)
            admit, forget, update, emit = gates.chunk(4, dim=1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * update.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            history.append(hidden)
        return {"history": torch.stack(history), "last_cell": cell}


def perceptron(*widths: int) -> nn.Sequential:
    """Linear layers through the given widths, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for width_in, width_out in pairwise(widths):
        layers += [nn.Linear(width_in, width_out), nn.ReLU()]
    return nn.Sequential(*layers)


class Recommender(nn.Module):
    """DLRM: embedding bags and dense features meet in pairwise dot products."""

    def __init__(self, dense_features: int, table_rows: Sequence[int], width: int) -> None:
        super().__init__()
        vectors = len(table_rows) + 1
        rows, columns = torch.tril_indices(vectors, vectors, offset=-1)
        self.pairs = rows * vectors + columns
        # nn.EmbeddingBag would export as a Loop.
        self.tables = nn.ModuleList(nn.Embedding(count, width) for count in table_rows)
        self.bottom = perceptron(dense_features, 512, 256, width)
        self.top = perceptron(width + len(self.pairs), 512, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> dict[str, Tensor]:
        summary = self.bottom(torch.log(dense.abs() + 1))
        bags = [table(sparse[index]).sum(dim=1) for index, table in enumerate(self.tables)]
        vectors = torch.stack([summary, *bags], dim=1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return {"probability": self.head(self.top(torch.cat([summary, products], dim=1))).sigmoid()}


class Preprocessing(nn.Module):
    """A uint8 BGR frame in NHWC becomes a cropped, normalised and padded RGB tensor in NCHW."""

    def __init__(self, crop: int, border: int) -> None:
        super().__init__()
        self.crop = crop
        self.border = border
        self.mean = torch.tensor([0.485, 0.456, 0.406])
        self.deviation = torch.tensor([0.229, 0.224, 0.225])

    def forward(self, frame: Tensor) -> dict[str, Tensor]:
        top, left = ((extent - self.crop) // 2 for extent in frame.shape[1:3])
        pixels = frame.float() / 255
        pixels = pixels[:, top : top + self.crop, left : left + self.crop].flip(3)
        pixels = ((pixels - 0.5) * 1.1 + 0.5).clamp(0, 1)
        pixels = (pixels - self.mean) / self.deviation
        return {"pixel_values": functional.pad(pixels.permute(0, 3, 1, 2), [self.border] * 4)}


class AdamWStep(nn.Module):
    """One AdamW update. Its inputs are `step`, `rate`, and four tensors for each named parameter."""

    FIRST_DECAY = 0.9
    SECOND_DECAY = 0.999
    EPSILON = 1e-8
    WEIGHT_DECAY = 0.01

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names

    def forward(self, step: Tensor, rate: Tensor, **state: Tensor) -> dict[str, Tensor]:
        # `step` counts the updates made so far, and so starts at zero.
        count = step.float() + 1
        step_size = rate / (1 - self.FIRST_DECAY**count)
        correction = (1 - self.SECOND_DECAY**count).sqrt()
        shrink = 1 - rate * self.WEIGHT_DECAY
        updated = {}
        for name in self.names:
            gradient = state[f"{name}_gradient"]
            mean = state[f"{name}_mean"] * self.FIRST_DECAY + gradient * (1 - self.FIRST_DECAY)
            # The graph is run on arbitrary inputs, where a negative variance would give NaN.
            variance = state[f"{name}_variance"].abs() * self.SECOND_DECAY
            variance = variance + gradient * gradient * (1 - self.SECOND_DECAY)
            direction = mean / (variance.sqrt() / correction + self.EPSILON)
            updated[f"new_{name}"] = state[name] * shrink - step_size * direction
            updated[f"new_{name}_mean"] = mean
            updated[f"new_{name}_variance"] = variance
        return updated
