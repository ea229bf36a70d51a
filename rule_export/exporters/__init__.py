"""Writes rules for other compilers."""
