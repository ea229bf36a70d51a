"""Compiles, verifies and times samples on a device, and keeps the labels."""
