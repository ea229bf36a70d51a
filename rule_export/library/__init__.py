"""The approved rules, as a versioned text file."""
