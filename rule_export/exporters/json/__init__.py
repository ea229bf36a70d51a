"""Rules as data, with the definitions of their features."""
