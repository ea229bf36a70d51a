"""Small models from text, and ONNX Runtime as the judge of what they mean."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from fusemine.workspace import shipped
from opgraph.files.read_model import model_of
from opgraph.onnx_io.importer import import_model
from opgraph.ops.dims import size_of, symbols_in
from opgraph.ops.onnx_dtypes import DTYPE_CODES

ROOT = Path(__file__).parents[2]
ZOO = shipped.ZOO_CORE
LIGHT = sorted((Path(onnx.__file__).parent / "backend" / "test" / "data" / "light").glob("*.onnx"))
CASES = sorted((ROOT / "tests" / "cases").rglob("*.onnxtxt"))


def parse(text, opset=18, ir_version=9):
    opsets = f'"" : {opset}, "com.microsoft" : 1, "com.microsoft.nchwc" : 1, "custom" : 1'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> {text}")


def graph_of(proto, dims=None, **options):
    return import_model(model_of(deepcopy(proto)), dims, **options).graph


def session(proto, save_optimised_to=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if save_optimised_to:
        options.optimized_model_filepath = str(save_optimised_to)
    else:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def nchwc_block():
    """ReorderInput pads its channels to a whole block. None where ONNX Runtime has no such op."""
    proto = parse("g (float[1,4,1,1] X) => (float[1,?,1,1] Y) { Y = com.microsoft.nchwc.ReorderInput(X) }")
    try:
        return session(proto).run(None, {"X": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:
        return None


def with_zero_weights(path):
    proto = onnx.load(path, load_external_data=False)
    for tensor in filter(onnx.external_data_helper.uses_external_data, proto.graph.initializer):
        zeros = np.zeros(tensor.dims, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        tensor.CopyFrom(onnx.numpy_helper.from_array(zeros, tensor.name))
    return proto


def assert_types_hold(proto, graph, *runs):
    """Every result has a type, and has it in each run. A symbol has one size throughout a run."""
    results = [
        name
        for node in graph.nodes
        for name in node.outputs
        if name in graph.consumers or name in graph.outputs
    ]
    assert [name for name in results if name not in graph.types] == []
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    runner = session(exposed)
    dtypes = {
        name: onnx.helper.tensor_dtype_to_np_dtype(DTYPE_CODES[t.dtype]) for name, t in graph.types.items()
    }
    for given in runs or [graph.sizes]:
        sizes = dict(given)
        feeds = {
            x: np.ones([size_of(d, sizes) for d in graph.types[x].shape], dtypes[x]) for x in graph.inputs
        }
        for name, array in zip(results, runner.run(None, feeds), strict=True):
            shape = graph.types[name].shape
            for dim, extent in zip(shape, array.shape, strict=True):
                _learn_size(dim, extent, sizes)
            assert (tuple(size_of(dim, sizes) for dim in shape), dtypes[name]) == (
                array.shape,
                array.dtype,
            ), name


def _learn_size(dim, extent, sizes):
    """A symbol that the importer made shows its size where it is first used."""
    for name in set(symbols_in([dim])) - sizes.keys():
        sizes[name] = next(size for size in range(4096) if size_of(dim, sizes | {name: size}) == extent)
