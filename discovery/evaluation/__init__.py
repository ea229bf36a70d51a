"""Compares fusion policies by timing their plans for the regions of models."""
