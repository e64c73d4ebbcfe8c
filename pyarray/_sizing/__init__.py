"""Sizing a model of mlx-lm without its weights: `pyarray estimate`."""
