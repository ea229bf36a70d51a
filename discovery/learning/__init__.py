"""Trains the classifier, and distils it into rules."""
