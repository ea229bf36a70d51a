"""How large a user's files may be. Each limit is far above real files, and docs/reference.md states it."""

from __future__ import annotations

import os

MAX_NODES = 500_000
"""In a model with its local functions inlined, subgraphs included."""
MAX_SUBGRAPH_DEPTH = 30
"""Protobuf reads 100 nested messages, and a subgraph takes three."""
MAX_CALL_DEPTH = 100
"""Of local functions that call each other."""
MAX_INLINED_BYTES = 256 << 20
"""What the copies of local functions may add to a model."""
MAX_BRACKET_DEPTH = 200
"""In ONNX text, whose parser recurses on the C stack."""
MAX_RANK = 32
"""A tensor with more axes has no known shape, so the ops on it are opaque."""
MAX_OPERANDS = 1024
"""A node with more is opaque."""

MAX_TENSOR_BYTES = 4 * 10**9
"""Of a tensor that ONNX Runtime would hold, and that no file stores."""
MAX_SAMPLE_BYTES = 2500 << 20
"""Of the tensors that labelling one sample holds, its float64 reference included."""

MAX_RULE_FILE_BYTES = 8 << 20
MAX_RULES = 10_000
MAX_CONDITIONS = 256
"""In one guard."""
MAX_TABLE_FILE_BYTES = 256 << 20
"""Of a CSV file."""


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
