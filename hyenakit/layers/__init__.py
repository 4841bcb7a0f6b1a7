"""Sequence mixers and feed-forward layers, (batch, length, d_model) in and out."""

from hyenakit.layers import filters
from hyenakit.layers.base import set_backend
from hyenakit.layers.feed_forward import GLU, MLP, SwiGLU
from hyenakit.layers.mixer import Mixer
from hyenakit.layers.mixers.attention import Attention
from hyenakit.layers.mixers.bidirectional import Bidirectional
from hyenakit.layers.mixers.h3 import H3
from hyenakit.layers.mixers.hyena import Hyena, HyenaLI, HyenaMR, HyenaSE
from hyenakit.layers.mixers.long_conv import LongConv
from hyenakit.layers.mixers.s4d import S4D
from hyenakit.layers.weight_decay import param_groups

__all__ = [
    "GLU",
    "H3",
    "MLP",
    "S4D",
    "Attention",
    "Bidirectional",
    "Hyena",
    "HyenaLI",
    "HyenaMR",
    "HyenaSE",
    "LongConv",
    "Mixer",
    "SwiGLU",
    "filters",
    "param_groups",
    "set_backend",
]
