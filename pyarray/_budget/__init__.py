"""The memory guard and batches."""
