"""The figures of a discovery and of its candidates."""
