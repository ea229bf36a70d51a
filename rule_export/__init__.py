"""The rule language, and the engine, library and exporters that work on it."""
