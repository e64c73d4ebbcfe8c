from mlx.core.fft import *
