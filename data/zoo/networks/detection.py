"""Object detectors with their box decoding, and a detector of keypoints."""

from functools import partial
from itertools import pairwise

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from networks.common import Model, Residual, conv_norm, image, network, stock
from networks.vision import inverted_residual

_silu_conv = partial(conv_norm, activation=nn.SiLU)
_OBJECT_CLASSES = 80


def detr() -> Model:
    backbone = transformers.ResNetConfig(
        depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], layer_type="basic", out_features=["stage4"]
    )
    module = stock(
        "DetrForObjectDetection", backbone_config=backbone, encoder_layers=1, decoder_layers=1, num_labels=91
    )
    return network(module, "logits", "pred_boxes", **image(320))


def rt_detr() -> Model:
    widths = [64, 128, 256, 512]
    backbone = transformers.RTDetrResNetConfig(
        depths=[1, 1, 1, 1], hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4]
    )
    module = stock(
        "RTDetrForObjectDetection",
        backbone_config=backbone,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=1,
        num_labels=_OBJECT_CLASSES,
    )
    return network(module, "logits", "pred_boxes", **image(256))


class SplitBlock(nn.Module):
    """YOLOv8's C2f: half of the channels pass a bottleneck, and all stages are concatenated."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        half = channels_out // 2
        self.enter, self.leave = _silu_conv(channels_in, 2 * half, 1), _silu_conv(3 * half, channels_out, 1)
        self.bottleneck, self.half_width = Residual(_silu_conv(half, half), _silu_conv(half, half)), half

    def forward(self, features: Tensor) -> Tensor:
        kept, passed = self.enter(features).split(self.half_width, 1)
        return self.leave(torch.cat([kept, passed, self.bottleneck(passed)], 1))


class Yolo(nn.Module):
    """YOLOv8n with the top-down half of its neck."""

    BINS = 16

    def __init__(self) -> None:
        super().__init__()
        self.stem = _silu_conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_silu_conv(a, b, 3, 2), SplitBlock(b, b))
            for a, b in pairwise([16, 32, 64, 128, 256])
        )
        self.before_pools, self.after_pools = _silu_conv(256, 128, 1), _silu_conv(512, 256, 1)
        self.neck = nn.ModuleList([SplitBlock(384, 128), SplitBlock(192, 64)])
        self.boxes, self.classes = (
            nn.ModuleList(nn.Sequential(_silu_conv(a, b), nn.Conv2d(b, b, 1)) for a in (256, 128, 64))
            for b in (4 * self.BINS, _OBJECT_CLASSES)
        )
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.anchors, self.strides = nn.Parameter(torch.empty(1, 2, 2100)), nn.Parameter(torch.empty(2100))

    def forward(self, picture: Tensor) -> Tensor:
        maps = [self.stem(picture)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pooled = [self.before_pools(maps.pop())]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [self.after_pools(torch.cat(pooled, 1))]
        for block in self.neck:
            levels.append(
                block(torch.cat([functional.interpolate(levels[-1], scale_factor=2), maps.pop()], 1))
            )
        heads = zip(levels, self.boxes, self.classes, strict=True)
        cells = torch.cat([torch.cat([box(x), kind(x)], 1).flatten(2) for x, box, kind in heads], 2)
        bins, scores = cells.split([4 * self.BINS, _OBJECT_CLASSES], 1)
        bins = bins.reshape(bins.shape[0], 4, self.BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(bins).flatten(1, 2).split(2, 1)
        low, high = self.anchors - before, self.anchors + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, scores.sigmoid()], 1)


def yolov8() -> Model:
    return network(Yolo(), "detections", **image(320))


class SingleShot(nn.Module):
    """SSDLite on three maps, with six anchors a cell."""

    def __init__(self) -> None:
        super().__init__()
        stem = [conv_norm(3, 16, 3, 2, nn.ReLU6), inverted_residual(16, 96, 24, 3, 2)]
        self.stem = nn.Sequential(*stem, inverted_residual(24, 144, 32, 3, 2))
        widths = [32, 96, 160, 256]
        self.stages = nn.ModuleList(inverted_residual(a, 6 * a, b, 3, 2) for a, b in pairwise(widths))
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(conv_norm(a, a, 3, 1, nn.ReLU6, groups=a), nn.Conv2d(a, 6 * b, 1))
                for a in widths[1:]
            )
            for b in (4, 21)
        )
        self.centres, self.extents = (nn.Parameter(torch.empty(3150, 2)) for _ in range(2))

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        features, offsets, scores = self.stem(picture), [], []
        for stage, box, kind in zip(self.stages, self.boxes, self.classes, strict=True):
            features = stage(features)
            offsets.append(box(features).permute(0, 2, 3, 1).reshape(1, -1, 4))
            scores.append(kind(features).permute(0, 2, 3, 1).reshape(1, -1, 21))
        offset = torch.cat(offsets, 1)
        centre = offset[..., :2] * 0.1 * self.extents + self.centres
        extent = (offset[..., 2:] * 0.2).exp() * self.extents
        corners = torch.cat([centre - extent / 2, centre + extent / 2], 2)
        return corners.clamp(0, 1), torch.cat(scores, 1).softmax(2)


def ssdlite() -> Model:
    return network(SingleShot(), "boxes", "scores", **image(320))


class Keypoints(nn.Module):
    """SuperPoint, with its suppression of scores that are not local maxima."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for a, b in pairwise([1, 64, 64, 128, 128]):
            layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        self.encoder = nn.Sequential(*layers[:-1])
        self.scores, self.descriptors = (
            nn.Sequential(nn.Conv2d(128, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, b, 1))
            for b in (65, 256)
        )

    def forward(self, grey: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(grey)
        scores = functional.pixel_shuffle(self.scores(features).softmax(1)[:, :-1], 8)
        peaks = torch.where(scores == functional.max_pool2d(scores, 9, 1, 4), scores, 0.0)
        return peaks, functional.normalize(self.descriptors(features))


def superpoint() -> Model:
    return network(Keypoints(), "scores", "descriptors", grey=torch.rand(2, 1, 64, 96))
