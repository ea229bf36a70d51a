"""Schedules a loop nest as vectorised C."""
