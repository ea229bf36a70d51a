"""The data that comes with fusemine: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

from opgraph.targets import TARGETS

_PACKAGE = Path(__file__).resolve().parents[1]
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"

ZOO = _DATA / "zoo"
LABELS = _DATA / "labels"
RULES = _DATA / "rules"
PROGRAMS, HELD_OUT_PROGRAMS = _DATA / "programs" / "mined", _DATA / "programs" / "held_out"
"""In PyTorch, for the targets with a compiler of their own. No shipped label is of the second."""

_CORE_NAMES = """
    adamw bert bert_dynamic bert_torchscript convnext dlrm efficientnet gpt2 gpt2_torchscript llama_decode
    llama_prefill llama_prefill_float16 lstm mobilenet_v2 preprocessing resnet50 swin t5 unet_block vit
    vit_torchscript whisper_encoder
"""
ZOO_CORE = tuple(ZOO / f"{name}.onnx" for name in _CORE_NAMES.split())
"""A fixed part of the zoo, for work that is too slow to do on all of it."""


def models_for(target: str) -> Path:
    return PROGRAMS if target in TARGETS and TARGETS[target].compiler else ZOO


def label_files(target: str = "*") -> list[Path]:
    """Each is named after its target."""
    return sorted(LABELS.glob(f"{target}.parquet"))
