"""Our C kernels, against ONNX Runtime's."""
