"""The hand-written policies that rules are compared with."""
