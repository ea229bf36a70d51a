"""The rule language: its syntax tree, parser and printer."""
