"""The node test cases of the installed onnx package."""

import warnings
from copy import deepcopy
from functools import cache

import numpy as np
import onnx


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def as_arrays(values):
    """None if one of them is a sequence, a map or absent."""
    arrays = [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]
    is_tensor = all(isinstance(array, np.ndarray | np.generic) for array in arrays)
    return list(map(np.asarray, arrays)) if is_tensor else None


def with_constants(model, feeds, names):
    """A copy in which the inputs `names` are constants. Cases feed what real models store."""
    model = deepcopy(model)
    for value in list(model.graph.input):
        if value.name in names:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds[value.name], value.name))
            model.graph.input.remove(value)
    return model
