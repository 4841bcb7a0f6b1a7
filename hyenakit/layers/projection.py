"""Projections between (batch, length, d_model) and the (batch, channels, length) of convolutions.

The matrix products do the transposing. `W @ x.T` leaves each stream channel-major, with strides
(length, batch * length, 1), and the output projection reads that as a column-major matrix.
"""

from typing import TypeGuard

from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers.planned import PLAIN_TENSORS, is_untouched


def is_plain(linear: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether reading the weight and bias of `linear` is as good as calling it."""
    return (
        type(linear) is nn.Linear and type(linear.weight) in PLAIN_TENSORS and is_untouched(linear)
    )


def project_in(
    linear: nn.Module, x: Tensor, streams: int, backend: str = "auto"
) -> tuple[Tensor, ...]:
    """Apply `linear` to x and cut the result into `streams` of (batch, channels, length)."""
    if x.shape[1] == 1 or not is_plain(linear):  # One position has nothing to transpose.
        return linear(x).mT.chunk(streams, dim=1)
    products = ops.projection(x.flatten(0, 1), linear.weight, linear.bias, streams, backend=backend)
    return tuple(product.unflatten(1, x.shape[:2]).transpose(0, 1) for product in products)


def project_out(linear: nn.Module, y: Tensor, backend: str = "auto") -> Tensor:
    """Apply `linear` to the channels of y (batch, channels, length): (batch, length, features)."""
    y = y.mT
    if y.shape[1] == 1 or not is_plain(linear):
        return linear(y.contiguous())  # Foreign code may well call `view`.
    return ops.linear(y, linear.weight, linear.bias, backend=backend)
