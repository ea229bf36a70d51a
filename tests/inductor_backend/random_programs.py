"""Seeded PyTorch programs, full of values that are broadcast or read twice."""

import random

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

UNARY = (
    *(torch.sin, torch.erf, torch.relu, torch.neg, functional.gelu, functional.silu),
    lambda x: (x * x + 1).rsqrt(),
    lambda x: x.clamp(-1, 1) ** 3,
    lambda x: torch.where(x != x.floor(), x, 0.5),
    lambda x: x * ((x > 0) & ~(x >= 1)),
    lambda x: x.softmax(-1),
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x / (x.abs().amax((2, 3))[..., None, None] + 1),
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    lambda x: functional.group_norm(x, 2),
    lambda x: x.permute(0, 2, 3, 1).contiguous().cos().permute(0, 3, 1, 2),
    lambda x: x[:, -1].cos()[:, None] * x,
    lambda x: x[..., 1::2].sum(-1, keepdim=True).sin() + x,
    lambda x: x.chunk(2, 1)[1].erf().repeat_interleave(2, 1) * x,
)
BINARY = (torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (b * b + 1))


def random_program(seed):
    """A function, and its arguments."""
    generator, shape = torch.Generator().manual_seed(seed), (2, 4, 6, 8)
    sizes = (shape, (4, 1, 1), (8,), (4, 4, 1, 1), (9, 4))
    arguments = [torch.randn(size, generator=generator) for size in sizes]
    arguments.append(torch.randint(4, (6, 8), generator=generator))

    def program(x, channels, row, weight, table, ids):
        draw = random.Random(seed)
        values = [functional.conv2d(x, weight) if draw.random() < 0.5 else x]
        small = [
            channels.sin(),
            (row * row + 1).sqrt(),
            functional.embedding(ids * 2, table).permute(2, 0, 1),
        ]
        for _ in range(7):
            value = draw.choice(UNARY)(draw.choice(values[-2:]))
            values.append(draw.choice(BINARY)(value, draw.choice([*small, *values[-3:]])))
        return (values[-1],)

    # Traced, since Dynamo would cut it at each draw.
    return make_fx(program)(*arguments), arguments
