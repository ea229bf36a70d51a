"""Writes the fused model and its kernel library."""
