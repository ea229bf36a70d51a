"""Labels as a table to learn from."""
