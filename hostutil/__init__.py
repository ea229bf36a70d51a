"""Files, child processes and errors: what has nothing to do with graphs."""

import os

# Each package that imports ONNX Runtime or MLflow imports this one first, and children inherit the
# setting. Both read it as they are imported, and would else report model names and usage to their makers.
os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
