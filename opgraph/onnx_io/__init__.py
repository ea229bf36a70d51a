"""ONNX to `Graph` and back: normalised ops, folded constants and symbolic shapes."""
