"""Each architecture at its real widths and a cut depth, with example inputs."""
