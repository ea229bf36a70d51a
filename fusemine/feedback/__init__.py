"""Feedback in a workspace: timing the library again, latencies from production, and revoking."""
