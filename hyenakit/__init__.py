"""Hyena- and H3-style sequence layers on fused Triton kernels."""

from hyenakit import layers, models, ops
from hyenakit.layers import param_groups, set_backend
from hyenakit.models import load

__version__ = "0.1.0"
__all__ = ["layers", "load", "models", "ops", "param_groups", "set_backend"]
