"""Making a recording of a program, and reading one."""
