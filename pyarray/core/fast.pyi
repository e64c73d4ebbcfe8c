from mlx.core.fast import *
