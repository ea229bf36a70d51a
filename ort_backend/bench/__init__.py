"""Times and profiles whole models."""
