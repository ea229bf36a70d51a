"""Mines samples, has them labelled, learns rules, and queues them for review."""

import hostutil  # noqa: F401 (turns telemetry off)
