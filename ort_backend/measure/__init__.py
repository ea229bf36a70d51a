"""Times an applied model against stock ONNX Runtime, and finds the groups that lose."""
