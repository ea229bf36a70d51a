"""Rewrite rules for onnxscript."""
