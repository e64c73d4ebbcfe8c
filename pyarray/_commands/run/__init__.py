"""`pyarray run`: starting a program as `python` would, and watching it."""
