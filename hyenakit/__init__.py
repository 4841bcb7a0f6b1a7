"""Hyena- and H3-style sequence layers on fused Triton kernels."""

from hyenakit import inference, layers, models, ops, testing
from hyenakit.layers import param_groups, set_backend
from hyenakit.layers.registry import register_layer
from hyenakit.layers.state import State
from hyenakit.models import load

__version__ = "0.1.0"
__all__ = [
    "State",
    "inference",
    "layers",
    "load",
    "models",
    "ops",
    "param_groups",
    "register_layer",
    "set_backend",
    "testing",
]
