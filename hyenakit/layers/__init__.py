"""Sequence mixers and feed-forward layers, (batch, length, d_model) in and out."""

from hyenakit.layers.attention import Attention
from hyenakit.layers.base import set_backend
from hyenakit.layers.feed_forward import MLP, SwiGLU
from hyenakit.layers.h3 import H3
from hyenakit.layers.hyena import Hyena, HyenaLI, HyenaMR, HyenaSE
from hyenakit.layers.s4d import S4D
from hyenakit.layers.weight_decay import param_groups

__all__ = [
    "H3",
    "MLP",
    "S4D",
    "Attention",
    "Hyena",
    "HyenaLI",
    "HyenaMR",
    "HyenaSE",
    "SwiGLU",
    "param_groups",
    "set_backend",
]
