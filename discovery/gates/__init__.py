"""The gates that stand between an approval and the library."""
