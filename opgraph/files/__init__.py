"""Reads model files, within limits, as sorted and inlined ONNX."""
