"""Keeping a program within a budget: the guard, fitting, and batches."""
