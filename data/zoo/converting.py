"""What ONNX Runtime's tools make of an export: quantised and half-precision files."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

Feeds = dict[str, np.ndarray]


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self.left = [feeds]

    def get_next(self) -> Feeds | None:
        return self.left.pop() if self.left else None


def _through_files(quantise: Callable[[Path, Path], None], model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        onnx.save(model, source)
        quantise(source, target)
        return onnx.load(target)


def dynamic_int8(model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    return _through_files(quantization.quantize_dynamic, model)


def static_int8(form: quantization.QuantFormat, model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    quantise = partial(
        quantization.quantize_static,
        calibration_data_reader=OneBatch(feeds),
        quant_format=form,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,  # Or products saturate on CPUs without VNNI.
    )
    return _through_files(quantise, model)


def int4(model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    return quantiser.model.model


def float16(model: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort(is_deterministic=True)
    return converted.model


CONVERSIONS: dict[str, Callable[[onnx.ModelProto, Feeds], onnx.ModelProto]] = {
    "dynamic_int8": dynamic_int8,
    "qdq_int8": partial(static_int8, quantization.QuantFormat.QDQ),
    "qlinear_int8": partial(static_int8, quantization.QuantFormat.QOperator),
    "int4": int4,
    "float16": float16,
}
