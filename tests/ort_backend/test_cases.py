"""Each file in tests/cases is ONNX text, whose header may hold:

# weights NAME ...     these inputs become seeded constant weights
# feed NAME = JSON     else seeded normal values; a single number fills the tensor
# want NAME = JSON     else what ONNX Runtime gives with optimisations off
# shapes NAME = JSON   for a dynamic input: one shape for each run
# must fuse
"""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.ort_backend.applied import fuse_all, kernels_only, saved, session_of

pytestmark = pytest.mark.usefixtures("comparing_in_this_process")

CASES = sorted((Path(__file__).parents[1] / "cases").rglob("*.onnxtxt"))
TOLERANCES = {"float16": (2e-3, 1e-3), "float32": (1e-4, 1e-5)}
QUICK = ("branch_captures_value",)
"""Each case costs a compile, so the others are slow tests."""


def header(text, word):
    return {name: json.loads(value) for name, value in re.findall(rf"^# {word} (\S+) = (.*)$", text, re.M)}


def parsed(text):
    model, random = onnx.parser.parse_model(text), np.random.default_rng(1)
    weights = " ".join(re.findall(r"^# weights (.*)$", text, re.M)).split()
    for value in [value for value in model.graph.input if value.name in weights]:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        array = random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        model.graph.input.remove(value)
    return model


def runs(model, text):
    random, given, shapes = np.random.default_rng(0), header(text, "feed"), header(text, "shapes")
    for turn in range(max(map(len, shapes.values()), default=1)):
        feeds = {}
        for value in model.graph.input:
            name, tensor = value.name, value.type.tensor_type
            shape = shapes[name][turn] if name in shapes else [dim.dim_value for dim in tensor.shape.dim]
            data = given[name] if name in given else random.standard_normal(shape)
            feeds[name] = np.full(shape, data, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        yield feeds


def outputs(session, feeds):
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_close(got, wanted):
    assert list(got) == list(wanted)
    for name, want in wanted.items():
        rtol, atol = TOLERANCES.get(want.dtype.name, (1e-12, 0))
        np.testing.assert_allclose(got[name], want, rtol=rtol, atol=atol, strict=True, err_msg=name)


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c.stem, marks=[] if c.stem in QUICK else pytest.mark.slow) for c in CASES]
)
def test_kernels_and_fallbacks_give_the_wanted_answers(case, tmp_path):
    text = case.read_text(encoding="utf-8")
    model = parsed(text)
    applied = fuse_all(saved(model, tmp_path / "case.onnx"), raw=True)
    assert applied.groups or "# must fuse" not in text
    for feeds in runs(model, text):
        stock = outputs(session_of(model), feeds)
        wanted = stock | {name: np.full_like(stock[name], v) for name, v in header(text, "want").items()}
        assert_close(outputs(kernels_only(applied), feeds), wanted)
        assert_close(outputs(session_of(applied.model), feeds), stock)
