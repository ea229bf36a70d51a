"""Networks that label every pixel or voxel, and those that read text."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from networks.common import Model, conv_norm, image, network, stock
from networks.vision import inverted_residual


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(features, like.shape[2:], mode="bilinear")


def segformer() -> Model:
    module = stock("SegformerForSemanticSegmentation", depths=[1, 1, 1, 1], num_labels=150)
    return network(module, "logits", **image(128))


def sam_decoder() -> Model:
    encoder = {"num_hidden_layers": 1, "hidden_size": 96, "mlp_dim": 96, "global_attn_indexes": []}
    return network(
        stock("SamModel", vision_config=encoder),
        "pred_masks",
        "iou_scores",
        image_embeddings=torch.randn(1, 256, 64, 64),
        input_points=1024 * torch.rand(1, 1, 3, 2),
        input_labels=torch.ones(1, 1, 3, dtype=torch.int64),
    )


class DeepLab(nn.Module):
    """DeepLabV3+ on a short MobileNet."""

    def __init__(self) -> None:
        super().__init__()
        self.shallow = nn.Sequential(conv_norm(3, 32, 3, 2), inverted_residual(32, 96, 24, 3, 2))
        self.deep = nn.Sequential(inverted_residual(24, 144, 64, 3, 2), inverted_residual(64, 384, 160, 3, 2))
        dilated = (conv_norm(160, 256, dilation=rate) for rate in (6, 12))
        self.pyramid = nn.ModuleList([conv_norm(160, 256, 1), *dilated])
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv_norm(160, 256, 1))
        self.merge, self.skip = conv_norm(1024, 256, 1), conv_norm(24, 48, 1)
        self.head = nn.Sequential(
            conv_norm(304, 304, groups=304), conv_norm(304, 256, 1), nn.Conv2d(256, 21, 1)
        )

    def forward(self, picture: Tensor) -> Tensor:
        shallow = self.shallow(picture)
        deep = self.deep(shallow)
        branches = [*(branch(deep) for branch in self.pyramid), _resized(self.pooled(deep), deep)]
        context = _resized(self.merge(torch.cat(branches, 1)), shallow)
        return _resized(self.head(torch.cat([context, self.skip(shallow)], 1)), picture).softmax(1)


def deeplab() -> Model:
    return network(DeepLab(), "classes", **image(256))


class NestedBlock(nn.Module):
    """U2-Net's residual block, which is a small U-Net."""

    def __init__(self, channels_in: int) -> None:
        super().__init__()
        self.enter, self.bottom = conv_norm(channels_in, 64), conv_norm(16, 16, dilation=2)
        self.down = nn.ModuleList([conv_norm(64, 16), conv_norm(16, 16)])
        self.up = nn.ModuleList([conv_norm(32, 16), conv_norm(32, 64)])

    def forward(self, features: Tensor) -> Tensor:
        entered = self.enter(features)
        fine = self.down[0](entered)
        coarse = self.down[1](functional.max_pool2d(fine, 2, ceil_mode=True))
        coarse = self.up[0](torch.cat([self.bottom(coarse), coarse], 1))
        return entered + self.up[1](torch.cat([_resized(coarse, fine), fine], 1))


class Saliency(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(map(NestedBlock, (3, 64, 128)))
        self.sides = nn.ModuleList(nn.Conv2d(64, 1, 3, padding=1) for _ in range(2))
        self.merge = nn.Conv2d(2, 1, 1)

    def forward(self, picture: Tensor) -> Tensor:
        fine = self.blocks[0](picture)
        coarse = self.blocks[1](functional.max_pool2d(fine, 2, ceil_mode=True))
        fine = self.blocks[2](torch.cat([_resized(coarse, fine), fine], 1))
        sides = [self.sides[0](fine), _resized(self.sides[1](coarse), fine)]
        return self.merge(torch.cat(sides, 1)).sigmoid()


def u2net() -> Model:
    return network(Saliency(), "mask", **image(160))


class VolumeUNet(nn.Module):
    """Three levels of nnU-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([self._stage(1, 32, 1), self._stage(32, 64, 2), self._stage(64, 128, 2)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(a, a // 2, 2, 2) for a in (128, 64))
        self.up = nn.ModuleList(self._stage(a, a // 2, 1) for a in (128, 64))
        self.head = nn.Conv3d(32, 4, 1)

    @staticmethod
    def _stage(a: int, b: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv3d(a, b, 3, stride, 1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU())

    def forward(self, volume: Tensor) -> Tensor:
        maps = [volume]
        for stage in self.down:
            maps.append(stage(maps[-1]))
        features = maps.pop()
        for grow, stage in zip(self.grow, self.up, strict=True):
            features = stage(torch.cat([grow(features), maps.pop()], 1))
        return self.head(features).softmax(1)


def nnunet() -> Model:
    return network(VolumeUNet(), "classes", volume=torch.randn(1, 1, 16, 32, 32))


class TextRegions(nn.Module):
    """CRAFT: a VGG, whose maps are merged upwards into scores for characters and for their links."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(conv_norm(a, b), nn.MaxPool2d(2)) for a, b in pairwise([3, 64, 128, 256])
        )
        self.merges = nn.ModuleList(
            nn.Sequential(conv_norm(a, 2 * b, 1), conv_norm(2 * b, b)) for a, b in ((384, 64), (128, 32))
        )
        self.head = nn.Sequential(conv_norm(32, 16), nn.Conv2d(16, 2, 1))

    def forward(self, page: Tensor) -> Tensor:
        maps = [page]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        features = maps.pop()
        for merge, finer in zip(self.merges, reversed(maps), strict=False):
            features = merge(torch.cat([_resized(features, finer), finer], 1))
        return self.head(features).permute(0, 2, 3, 1)


def craft() -> Model:
    return network(TextRegions(), "scores", **image(128))


class LineReader(nn.Module):
    """CRNN: convolutions, a bidirectional LSTM, and scores for CTC."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for (a, b), pool in zip(pairwise([1, 64, 128, 256, 256]), (2, 2, (2, 1), (2, 1)), strict=True):
            layers += [conv_norm(a, b), nn.MaxPool2d(pool)]
        self.encoder = nn.Sequential(*layers)
        self.lstm, self.head = nn.LSTM(256, 256, bidirectional=True), nn.Linear(512, 97)

    def forward(self, line: Tensor) -> Tensor:
        columns = self.encoder((line - 0.5) / 0.5).mean(2).permute(2, 0, 1)
        return self.head(self.lstm(columns)[0]).log_softmax(2)


def crnn() -> Model:
    return network(LineReader(), "characters", line=torch.rand(1, 1, 32, 128))


def mgp_str() -> Model:
    settings = {"num_hidden_layers": 1, "num_bpe_labels": 2048, "num_wordpiece_labels": 2048}
    module = stock("MgpstrForSceneTextRecognition", hidden_size=384, num_attention_heads=6, **settings)
    return network(_CharacterScores(module), "characters", pixel_values=torch.randn(1, 3, 32, 128))


class _CharacterScores(nn.Sequential):
    def forward(self, word: Tensor) -> Tensor:
        return self[0](word).logits[0].softmax(2)
