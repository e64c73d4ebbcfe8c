"""Assembling an ONNX graph from MLX weights, without holding the model twice."""

from pyarray._onnx.writer import GraphWriter

__all__ = ["GraphWriter"]
