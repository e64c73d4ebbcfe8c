"""Serving models from one worker thread."""
