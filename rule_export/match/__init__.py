"""Where a rule's pattern and guard hold."""
