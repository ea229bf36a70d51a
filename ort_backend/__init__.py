"""A plan becomes a model and a kernel library for ONNX Runtime."""

import opgraph  # noqa: F401 (turns telemetry off)
