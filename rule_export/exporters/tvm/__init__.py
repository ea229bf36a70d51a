"""A pattern table for TVM's Relax."""
