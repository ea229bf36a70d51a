"""Lowers a group to a loop nest."""
