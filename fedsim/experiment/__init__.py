"""The jobs behind the commands: run an experiment, or attack one update."""
