"""Verifies and times both sides of a sample, on any device."""
