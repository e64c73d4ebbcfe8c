"""`Array`, its constructors and `track`."""
