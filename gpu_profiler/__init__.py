"""Compiles, verifies and times samples on a device, and keeps the labels."""

import opgraph  # noqa: F401 (turns telemetry off)
