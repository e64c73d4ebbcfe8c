"""What people read and run: the log, text views and the command line."""
