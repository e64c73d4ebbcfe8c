"""Which of MLX's backends the tests are running on."""

import io

import mlx.core as mx

ON_GPU = mx.default_device().type == mx.gpu
ON_CUDA = mx.cuda.is_available()


def has_gpu_kernels():
    """False also for a GPU that is simulated with the CPU's kernels: MLX fuses nothing for that."""
    mx.export_to_dot(graph := io.StringIO(), mx.fast.rms_norm(mx.ones(2), None, 1e-5))
    return "RMSNorm" in graph.getvalue()


HAS_GPU_KERNELS = has_gpu_kernels()
