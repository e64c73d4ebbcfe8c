"""Speed and memory, as ratios against raw MLX in one run: `python -m bench`."""
