import os

# No test may reach the MLflow server of a developer's team.
os.environ.pop("MLFLOW_TRACKING_URI", None)
