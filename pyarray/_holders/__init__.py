"""Walking holders, and naming paths."""
