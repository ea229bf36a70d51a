"""Matmuls and dense convolutions, on one register tile."""
