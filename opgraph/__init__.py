"""Graphs: ONNX in and out, the op table, groups, legality and canonical keys."""
