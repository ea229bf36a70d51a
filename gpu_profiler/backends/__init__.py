"""What each target builds and measures with."""
