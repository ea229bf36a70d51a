"""Image and video classifiers, face embeddings, and networks from images to images."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.common import CLASSES, Gate, Model, Residual, conv_norm, image, network, stock


def _classifier(family: str, side: int = 224, **settings: Any) -> Model:
    module = stock(f"{family}ForImageClassification", num_labels=CLASSES, **settings)
    return network(module, "logits", **image(side))


regnet = partial(_classifier, "RegNet", depths=[1, 1, 2, 1], hidden_sizes=[48, 104, 208, 440], groups_width=8)
mobilevit = partial(_classifier, "MobileViTV2", 256, n_attn_blocks=[1, 1, 1], width_multiplier=0.5)
levit = partial(_classifier, "Levit", depths=[1, 1, 1])
swiftformer = partial(_classifier, "SwiftFormer", depths=[2, 1, 1, 2])
focalnet = partial(_classifier, "FocalNet", depths=[1, 1, 1, 1], hidden_sizes=[96, 192, 384, 768])
cvt = partial(_classifier, "Cvt", depth=[1, 2, 3])
hiera = partial(_classifier, "Hiera", depths=[1, 1, 1, 1])


def timesformer() -> Model:
    module = stock("TimesformerForVideoClassification", num_hidden_layers=1, num_frames=4, num_labels=400)
    return network(module, "logits", pixel_values=torch.randn(1, 4, 3, 224, 224))


def swin2sr() -> Model:
    settings = {"embed_dim": 60, "depths": [2], "num_heads": [6], "upsampler": "pixelshuffledirect"}
    return network(stock("Swin2SRForImageSuperResolution", **settings), "reconstruction", **image(64))


class Concatenated(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, super().forward(features)], 1)


def _pooled_head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


def densenet() -> Model:
    layers, channels = [conv_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage in range(3):
        for _ in range(3):
            growth = nn.Conv2d(128, 32, 3, padding=1, bias=False)
            layers.append(
                Concatenated(nn.BatchNorm2d(channels), nn.ReLU(), conv_norm(channels, 128, 1), growth)
            )
            channels += 32
        layers += [nn.BatchNorm2d(channels), nn.ReLU()]
        if stage < 2:
            layers += [nn.Conv2d(channels, 128 << stage, 1, bias=False), nn.AvgPool2d(2)]
            channels = 128 << stage
    return network(nn.Sequential(*layers, *_pooled_head(channels)), "logits", **image())


def inverted_residual(
    channels_in: int, inner: int, channels_out: int, kernel: int, stride: int, is_v3: bool = False
) -> nn.Module:
    activation = nn.Hardswish if is_v3 else nn.ReLU6
    layers = [
        conv_norm(channels_in, inner, 1, 1, activation),
        conv_norm(inner, inner, kernel, stride, activation, groups=inner),
    ]
    if is_v3:
        squeeze = (nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, inner // 4, 1), nn.ReLU())
        layers.append(Gate(*squeeze, nn.Conv2d(inner // 4, inner, 1), nn.Hardsigmoid()))
    layers.append(conv_norm(inner, channels_out, 1, 1, nn.Identity))
    return (Residual if stride == 1 and channels_in == channels_out else nn.Sequential)(*layers)


def mobilenet_v3() -> Model:
    blocks = [(16, 64, 24, 3, 2), (24, 72, 40, 5, 2), (40, 120, 40, 5, 1), (40, 240, 80, 3, 2)]
    blocks += [(80, 480, 112, 3, 1), (112, 672, 160, 5, 2), (160, 960, 160, 5, 1)]
    module = nn.Sequential(
        conv_norm(3, 16, 3, 2, nn.Hardswish),
        *(inverted_residual(*block, is_v3=index > 0) for index, block in enumerate(blocks)),
        conv_norm(160, 960, 1, 1, nn.Hardswish),
        *_pooled_head(960),
    )
    return network(module, "logits", **image())


class FaceEmbedding(nn.Module):
    """ArcFace's IResNet, whose blocks normalise first and use PReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_norm(3, 64, 3, 1, partial(nn.PReLU, 64))
        stages = [(64, 64), (64, 128), (128, 256), (256, 512)]
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(a),
                conv_norm(a, b, 3, 1, partial(nn.PReLU, b)),
                conv_norm(b, b, 3, 2, nn.Identity),
            )
            for a, b in stages
        )
        self.shortcuts = nn.ModuleList(conv_norm(a, b, 1, 2, nn.Identity) for a, b in stages)
        self.head = nn.Sequential(
            nn.BatchNorm2d(512), nn.Flatten(), nn.Linear(512 * 49, 128), nn.BatchNorm1d(128)
        )

    def forward(self, face: Tensor) -> Tensor:
        features = self.stem((face - 127.5) / 128)
        for block, shortcut in zip(self.blocks, self.shortcuts, strict=True):
            features = block(features) + shortcut(features)
        return functional.normalize(self.head(features))


def arcface() -> Model:
    return network(FaceEmbedding(), "embedding", **image(112))


class SuperResolution(nn.Module):
    """ESRGAN with one dense block, at twice the size."""

    def __init__(self) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.stem, self.trunk = conv(3, 64), conv(64, 64)
        growing = (Concatenated(conv(64 + 32 * index, 32), nn.LeakyReLU(0.2)) for index in range(4))
        self.dense = nn.Sequential(*growing, conv(192, 64))
        self.head = nn.Sequential(nn.Upsample(scale_factor=2), conv(64, 64), nn.LeakyReLU(0.2), conv(64, 3))

    def forward(self, picture: Tensor) -> Tensor:
        features = self.stem(picture)
        return self.head(features + self.trunk(self.dense(features) * 0.2 + features)).clamp(0, 1)


def esrgan() -> Model:
    return network(SuperResolution(), "picture", **image(32))


def style_transfer() -> Model:
    def stage(a: int, b: int, kernel: int = 3, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(a, b, kernel, stride, kernel // 2, padding_mode="reflect")
        return nn.Sequential(conv, nn.InstanceNorm2d(b, affine=True))

    down = [stage(3, 32, 9), nn.ReLU(), stage(32, 64, 3, 2), nn.ReLU(), stage(64, 128, 3, 2), nn.ReLU()]
    up = [layer for a in (128, 64) for layer in (nn.Upsample(scale_factor=2), stage(a, a // 2), nn.ReLU())]
    middle = Residual(stage(128, 128), nn.ReLU(), stage(128, 128))
    module = nn.Sequential(
        *down, middle, *up, nn.Conv2d(32, 3, 9, padding=4, padding_mode="reflect"), nn.Tanh()
    )
    return network(module, "picture", **image(128))
