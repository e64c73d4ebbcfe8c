"""Peaks: predicting the memory that an evaluation takes, and explaining the highest."""
