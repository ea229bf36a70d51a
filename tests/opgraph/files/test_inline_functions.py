from copy import deepcopy

import numpy as np
import onnx
import pytest

from opgraph.files.inline_functions import inline_functions
from tests.opgraph.onnx_runs import graph_of, parse, session


def function(text, opset=18):
    return f'<domain: "custom", opset_import: ["" : {opset}, "custom" : 1]> {text}'


LEAKY = function(
    "Leaky <slope: float = 0.25> (x) => (y) { t = Neg(x) y = LeakyRelu<alpha: float = @slope>(t) }"
)
MODELS = {
    "attributes, given and default": f"{{ t = custom.Leaky<slope = 0.5>(X) Y = custom.Leaky(t) }} {LEAKY}",
    "an attribute that is passed on": "{ Y = custom.F<a = 3.0>(X) }"
    + function("F <a> (x) => (y) { t = custom.Leaky<slope: float = @a>(x) y = Add(t, x) }")
    + LEAKY,
    "an attribute that is left out": "{ Y = custom.F(X) }"
    + function("F <a> (x) => (y) { y = Elu<alpha: float = @a>(x) }"),
    "an omitted operand": "{ Y = custom.F(X) }" + function("F (x, low) => (y) { y = Clip(x, low) }"),
    "an unused result": "{ Y, unused = custom.F(X) }" + function("F (x) => (y, z) { z = Exp(x) y = Neg(z) }"),
    "names that the caller has too": "{ t = Exp(X) u = custom.F(t) Y = Sub(t, u) }"
    + function("F (u) => (t) { X = Abs(u) Y = Sin(X) t = Neg(Y) }"),
    "a branch that captures an operand": "{ t = custom.F(X) Y = custom.F(t) }"
    + function(
        """F (x) => (y) { yes = Constant<value = bool {1}>()
        y = If<then_branch = a () => (float[4] t) { t = Cos(x) },
               else_branch = b () => (float[4] t) { t = Neg(x) }>(yes) }"""
    ),
    "a call in a branch": """{ yes = Constant<value = bool {1}>()
        Y = If<then_branch = a () => (float[4] t) { t = custom.Leaky(X) },
               else_branch = b () => (float[4] t) { t = Neg(X) }>(yes) }"""
    + LEAKY,
    "another opset with the same ops": "{ Y = custom.F(X) }" + function("F (x) => (y) { y = Tanh(x) }", 14),
}


@pytest.mark.parametrize("body", MODELS.values(), ids=MODELS)
def test_an_inlined_model_gives_what_its_calls_gave(body):
    model = parse(f"g (float[4] X) => (float[4] Y) {body}")
    flat = deepcopy(model)
    inline_functions(flat)
    assert not flat.functions
    onnx.checker.check_model(flat)
    feeds = {"X": np.array([-2, -0.5, 0.5, 2], np.float32)}
    np.testing.assert_array_equal(session(flat).run(None, feeds), session(model).run(None, feeds))


def test_a_function_may_return_its_operand():
    model = parse("g (float[4] X) => (float[4] Y) { Y = custom.F(X) }" + function("F (x) => (x) {}"))
    assert [(node.op, node.inputs) for node in graph_of(model).nodes] == [("Identity", ("X",))]


def test_a_function_whose_ops_would_change_meaning_stays_a_call():
    body = "{ Y = custom.F(X) }" + function("F (x) => (y) { y = Softmax(x) }", 11)
    model = parse(f"g (float[2,3,4] X) => (float[2,3,4] Y) {body}")
    inline_functions(model)
    assert [each.name for each in model.functions] == ["F"]
    assert [node.opaque for node in graph_of(model).nodes] == ["unknown op"]
