"""The steps that the commands and the Python API run in a workspace."""
