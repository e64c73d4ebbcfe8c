"""The `pyarray` command, with a file for each subcommand, and the pytest plugin."""
