"""Layers to use beside `Mamba2Block` in your own models."""

from .nn.layers import RMSNorm

__all__ = ["RMSNorm"]
