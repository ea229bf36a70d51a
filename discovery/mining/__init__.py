"""Mines samples from models."""
