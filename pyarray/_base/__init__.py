"""Plumbing that needs no MLX: errors, text, files, holder paths, imports and the logger."""
