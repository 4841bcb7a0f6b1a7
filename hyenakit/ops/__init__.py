"""Functions on tensors, each with a PyTorch reference and swappable backends."""

from hyenakit.ops.attention import attention
from hyenakit.ops.fft_conv import fft_conv
from hyenakit.ops.fir_conv import fir_conv
from hyenakit.ops.hyena_filter import hyena_filter as hyena_filter
from hyenakit.ops.linear import linear
from hyenakit.ops.modal_conv import modal_conv
from hyenakit.ops.projection import projection as projection
from hyenakit.ops.runtime.dispatch import explain, register_backend
from hyenakit.ops.swiglu import swiglu

__all__ = [
    "attention",
    "explain",
    "fft_conv",
    "fir_conv",
    "linear",
    "modal_conv",
    "register_backend",
    "swiglu",
]
