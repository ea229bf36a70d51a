"""Mines samples, has them labelled, learns rules, and queues them for review."""

import opgraph  # noqa: F401 (turns telemetry off)
