"""Compares a fused model with its original."""
