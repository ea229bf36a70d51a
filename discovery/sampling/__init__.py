"""Chooses which samples to measure."""
