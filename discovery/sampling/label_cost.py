"""About what a label costs. That only orders the samples, and is never reported."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from discovery.mining.enumerate_merges import MAX_OPS
from discovery.mining.mine import Mined
from discovery.sampling.shape_sweeps import largest_bytes
from featurize.features import Value
from gpu_profiler.backends.registry import backend_of
from opgraph.fusion.sample import Sample
from opgraph.ops.dims import product, size_of
from opgraph.ops.kinds import CONTRACTIONS
from opgraph.type_inference import geometry_of

MAX_ELEMENTS = 2**26
"""Over all of a group's values, which verifying holds as float64. A larger sample is only swept."""

_LABEL_S, _SINGLE_OP_S, _OP_S, _ELEMENT_S = 0.07, 0.08, 0.003, 22e-9
_DENSE_LABEL_S, _PRODUCT_S = 0.22, 0.8e-9
_COPIED_BYTE_S = 2e-9
_BYTES_A_US, _FLOPS_A_US = 3e4, 4e4

Cost = Callable[[Mined], float]


def elements_in(sample: Sample) -> int:
    return sum(tensor.elements for tensor in sample.group.types.values())


def products_in(sample: Sample) -> int:
    """Multiplications of its matmuls and convs."""
    group = sample.group
    dense = (node for node in group.nodes if node.kind in CONTRACTIONS)
    return sum(size_of(product(geometry_of(node, group.types).loops), {}) for node in dense)


def estimated_us(features: Mapping[str, Value]) -> float:
    """About how long a sample runs. This only says which ones to measure first."""
    return float(features["bytes_moved"]) / _BYTES_A_US + float(features["flops"]) / _FLOPS_A_US


def cost_s(mined: Mined) -> float:
    """About how long its label takes."""
    streaming_s = (
        _LABEL_S
        + _SINGLE_OP_S * mined.sample.is_single_op
        + _OP_S * min(len(mined.sample.group.nodes), MAX_OPS)
        + _ELEMENT_S * elements_in(mined.sample)
    )
    products = products_in(mined.sample)
    return streaming_s + (_DENSE_LABEL_S + _PRODUCT_S * products if products else 0)


def host_cost_s(mined: Mined) -> float:
    return cost_s(mined) if elements_in(mined.sample) <= MAX_ELEMENTS else math.inf


def label_cost(target: str) -> Cost:
    """About how many seconds a label takes. It is infinite for a sample that is too large to measure."""
    if backend_of(target).swept_bytes:
        return lambda mined: _LABEL_S + _COPIED_BYTE_S * largest_bytes(mined.sample.group)
    return host_cost_s
