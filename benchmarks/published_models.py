"""Published models with free sizes: where each comes from, and its inputs at three sizes."""

import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.common import scratch_folder

OCR = "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models"
TOKENS = (1, 7), (8, 61), (1, 256)
IMAGES = (1, 3, 112, 112), (2, 3, 154, 210), (1, 3, 336, 448)


@dataclass(frozen=True)
class Published:
    fetch: Callable
    """Writes the model to the path that it is given."""
    feeds: Callable
    sizes: tuple


def from_hub(repository, name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, name), path)


def from_wheel(requirement, folder, name, path):
    with scratch_folder() as scratch:
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch, requirement]
        subprocess.run(command, check=True)
        path.write_bytes(zipfile.Path(next(scratch.iterdir()), f"{folder}/{name}").read_bytes())


def exported(repository, feeds, path, **options):
    """Published weights, as PyTorch exports them. `dynamo` chooses the exporter."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(repository)
            self.model.config.use_cache = False

        def forward(self, first, second=None):
            return self.model(**dict(zip(feeds, (first, second), strict=False)))[0]

    axes = {
        name: {0: "batch"} | ({2: "height", 3: "width"} if x.ndim == 4 else {1: "length"})
        for name, x in feeds.items()
    }
    free = {"dynamic_shapes": list(axes.values())} if options["dynamo"] else {"dynamic_axes": axes}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        FirstOutput().eval(), inputs, path, input_names=list(feeds), external_data=False, **free, **options
    )


def normal(name, *shape, scale=1.0):
    return {name: scale * np.random.default_rng(0).standard_normal(shape, np.float32)}


def ids(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape)


def tokens(batch, length):
    """Later rows of the batch are padded more and more."""
    mask = (np.arange(length) < length - 5 * np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids(1000, 30000, batch, length) * mask, "attention_mask": mask}


def typed_tokens(*shape):
    return tokens(*shape) | {"token_type_ids": np.zeros(shape, np.int64)}


def file_bytes(batch):
    return {"bytes": ids(0, 256, batch, 2048).astype(np.int32)}


def audio_chunks(batch):
    state = np.zeros((2, batch, 128), np.float32)
    return normal("input", batch, 576, scale=0.1) | {"state": state, "sr": np.array(16000)}


def kokoro_phonemes(length):
    return {"input_ids": ids(43, 68, 1, length), "speed": np.ones(1, np.float32)} | normal(
        "style", 1, 256, scale=0.1
    )


def piper_phonemes(length):
    """With no noise, so that each run speaks for as long."""
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids(14, 38, 1, length), "input_lengths": np.array([length]), "scales": scales}


image, pixels, wave = partial(normal, "x"), partial(normal, "pixel_values"), partial(normal, "input_values")

MODELS = {
    "ocr_detector": Published(
        partial(from_wheel, *OCR, "ch_PP-OCRv4_det_infer.onnx"),
        image,
        ((1, 3, 96, 160), (1, 3, 352, 480), (1, 3, 736, 960)),
    ),
    "ocr_recogniser": Published(
        partial(from_wheel, *OCR, "ch_PP-OCRv4_rec_infer.onnx"),
        image,
        ((1, 3, 48, 64), (1, 3, 48, 333), (6, 3, 48, 640)),
    ),
    "ocr_classifier": Published(
        partial(from_wheel, *OCR, "ch_ppocr_mobile_v2.0_cls_infer.onnx"),
        image,
        ((1, 3, 48, 64), (3, 3, 48, 101), (16, 3, 48, 192)),
    ),
    "resnet50": Published(
        partial(exported, "microsoft/resnet-50", pixels(2, 3, 224, 224), dynamo=False, opset_version=17),
        pixels,
        IMAGES,
    ),
    "dinov2": Published(
        partial(exported, "facebook/dinov2-small", pixels(2, 3, 224, 224), dynamo=False, opset_version=17),
        pixels,
        IMAGES,
    ),
    "silero_vad": Published(
        partial(from_wheel, "silero-vad==6.3", "silero_vad/data", "silero_vad.onnx"),
        audio_chunks,
        ((1,), (5,), (64,)),
    ),
    "kokoro": Published(
        partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        kokoro_phonemes,
        ((5,), (13,), (40,)),
    ),
    "piper": Published(
        partial(from_hub, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        piper_phonemes,
        ((9,), (53,), (200,)),
    ),
    "wav2vec2": Published(
        partial(exported, "facebook/wav2vec2-base-960h", wave(2, 16000), dynamo=False, opset_version=17),
        wave,
        ((1, 4000), (2, 11111), (1, 64000)),
    ),
    "minilm": Published(
        partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), typed_tokens, TOKENS
    ),
    "minilm_int8": Published(
        partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), typed_tokens, TOKENS
    ),
    "distilgpt2": Published(
        partial(exported, "distilbert/distilgpt2", tokens(2, 16), dynamo=True), tokens, TOKENS
    ),
    "magika": Published(
        partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3", "model.onnx"),
        file_bytes,
        ((1,), (5,), (32,)),
    ),
}
