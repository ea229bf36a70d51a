"""The loop nest that every target schedules, and its expressions."""
