"""One function for each command. They import the stages late, so that `--help` stays quick."""
