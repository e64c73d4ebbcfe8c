"""`Array`'s base class. Type checkers read `signatures.pyi` instead."""

import mlx.core as mx

Signatures = mx.array
