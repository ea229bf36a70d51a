"""Writes small models, and runs them in stock ONNX Runtime as a user would."""

import numpy as np
import onnx
import onnxruntime as ort

import fusemine

OPSETS = '["" : 18, "com.microsoft" : 1]'


def model_of(text, opsets=OPSETS, ir_version=9, **weights):
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {opsets}>\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def fuse_all(path, name="fast.onnx", measure=False, **options):
    return fusemine.apply(
        path, path.with_name(name), fuse_all=True, workspace=path.parent / "none", measure=measure, **options
    )


def session_of(model, *libraries, optimise=False, threads=1):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in filter(None, libraries):
        options.register_custom_ops_library(str(library))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def kernels_only(applied, **options):
    """A session in which no fallback can answer."""
    model = onnx.load(applied.model, load_external_data=False)
    kept = [function for function in model.functions if not function.domain.startswith("fusemine")]
    model.ClearField("functions")
    model.functions.extend(kept)
    bare = saved(model, applied.model.with_name("bare.onnx"))
    return session_of(bare, applied.library, **options)


def assert_same_answers(path, applied, *feeds, tolerance=1e-4):
    """With the kernels and with the fallbacks, both with all of ONNX Runtime's optimisations."""
    stock = session_of(path)
    for session in (
        kernels_only(applied, optimise=True, threads=2),
        session_of(applied.model, optimise=True),
    ):
        for each in feeds:
            for got, wanted in zip(session.run(None, each), stock.run(None, each), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


def convolutions():
    """ONNX Runtime lays it out in blocks of channels, and a group is left after that."""
    return model_of(
        """g (float[1,16,8,8] x) => (float[1,32,8,8] y) {
            a = Conv(x, w1)
            b = Relu(a)
            c = Conv(b, w2)
            d = Sin(c)
            y = Abs(d)
        }""",
        w1=normal(32, 16, 1, 1) / 4,
        w2=normal(32, 32, 1, 1) / 6,
    )


def rows():
    return model_of(
        """g (float[batch,40] x, float[batch,40] y) => (float[batch,40] z) {
            m = MatMul(x, w)
            s = Sub(m, y)
            z = Softmax(s)
        }""",
        w=normal(40, 40) / 6,
    )
