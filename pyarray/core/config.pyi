from mlx.core.config import *
