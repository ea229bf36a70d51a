import os

import hostutil  # noqa: F401 (turns telemetry off before any test imports ONNX Runtime)

# No test may reach the MLflow server of a developer's team.
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Tests start hundreds of interpreters, and each would compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
