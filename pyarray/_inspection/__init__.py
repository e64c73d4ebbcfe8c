"""Taking a sample of the running program: its live arrays, and who holds each."""
