"""Judging a recording: one small rule for each kind of growth. Nothing here imports MLX."""
