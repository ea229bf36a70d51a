"""Schedules a loop nest as CUDA."""
