"""Errors, sizes and text, atomic files, extras and the logger."""
