"""Reads a rule file, and reports its errors and overlaps."""
