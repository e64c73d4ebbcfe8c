"""The `pyarray` command, with a file or a folder for each subcommand."""
