"""Ties a model in ONNX Runtime's NCHWc layout to CPUs with its block size.

Elsewhere such a model would run, and give wrong answers.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ort_backend.sessions import NCHWC_DOMAIN

_PREFIX = "fusemine.block_check"


def block_check(block: int) -> list[NodeProto]:
    """Stock nodes whose shapes fit only where the block is `block`, and which the error names.

    They fail while the model loads, before any optimisation. Where they fit, ONNX Runtime folds
    the last into a constant, and drops the others.
    """
    few, padded, wanted, both = (f"{_PREFIX}.{name}" for name in ("few", "padded", "wanted", "both"))
    advice = (
        f"fusemine: this model was made for CPUs whose NCHWc block size is {block}, and this CPU's differs. "
        "Run `fusemine apply` on this machine, or with --portable."
    )
    return [
        _channels(few, 4),
        _channels(wanted, block),
        helper.make_node("ReorderInput", [few], [padded], padded, domain=NCHWC_DOMAIN),
        helper.make_node("Add", [padded, wanted], [both], advice),
        helper.make_node("Shape", [both], [_PREFIX], _PREFIX),
    ]


def _channels(name: str, count: int) -> NodeProto:
    zeros = numpy_helper.from_array(np.zeros((1, count, 1, 1), np.float32))
    return helper.make_node("Constant", [], [name], name, value=zeros)
