"""Compiles, verifies and times samples on a device, and keeps the labels."""

import hostutil  # noqa: F401 (turns telemetry off)
