"""Pointwise, layout and reduction loops."""
