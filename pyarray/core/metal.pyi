from mlx.core.metal import *
