"""A plan becomes a model and a kernel library for ONNX Runtime."""

import hostutil  # noqa: F401 (turns telemetry off)
