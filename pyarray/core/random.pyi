from mlx.core.random import *
