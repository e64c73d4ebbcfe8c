"""What pyarray has seen, as plain data, and its files. Nothing here imports MLX."""
