"""Hyena- and H3-style sequence layers on fused Triton kernels."""

__version__ = "0.1.0"
