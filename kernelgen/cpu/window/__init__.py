"""Pools, resizes and depthwise convolutions."""
