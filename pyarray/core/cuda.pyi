from mlx.core.cuda import *
