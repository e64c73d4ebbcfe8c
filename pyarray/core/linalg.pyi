from mlx.core.linalg import *
