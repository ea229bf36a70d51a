"""Loads a model, and has ONNX Runtime optimise it."""
