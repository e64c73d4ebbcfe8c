"""Showing records: the log, tables, the live screen, the HTML page and the Chrome trace."""
