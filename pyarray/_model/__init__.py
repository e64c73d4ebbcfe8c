"""The model of MLX's evaluation: C++ that is compiled against the installed MLX."""
