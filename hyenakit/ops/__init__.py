"""Functions on tensors, each with a PyTorch reference and swappable backends."""

from hyenakit.ops.add_norm import add_norm as add_norm
from hyenakit.ops.attention import attention
from hyenakit.ops.cross_entropy import cross_entropy as cross_entropy
from hyenakit.ops.fft_conv import fft_conv
from hyenakit.ops.fir_conv import fir_conv
from hyenakit.ops.hyena_filter import hyena_filter as hyena_filter
from hyenakit.ops.linear import linear
from hyenakit.ops.modal_conv import modal_conv
from hyenakit.ops.padding import padding as padding
from hyenakit.ops.projection import projection as projection
from hyenakit.ops.runtime.dispatch import explain, register_backend
from hyenakit.ops.ssm_modes import ssm_modes as ssm_modes
from hyenakit.ops.steps import fir_step as fir_step
from hyenakit.ops.steps import modal_step as modal_step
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
