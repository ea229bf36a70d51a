"""Review in MLflow: the store, what a discovery logs to it, the decisions, and the server."""
