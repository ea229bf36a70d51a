"""A candidate's page: its facts, words and plots."""
