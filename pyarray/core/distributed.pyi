from mlx.core.distributed import *
