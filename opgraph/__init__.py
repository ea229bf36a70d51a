"""Graphs: ONNX in and out, the op table, groups, legality and canonical keys."""

import os

# Each package that imports ONNX Runtime or MLflow imports this one first, and children inherit the
# setting. Both read it as they are imported, and would else report model names and usage to their makers.
os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")
