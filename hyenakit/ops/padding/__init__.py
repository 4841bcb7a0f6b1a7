"""Zeros at the padding of a layer's input or output. Layers call this op; it is not public."""

import torch
from torch import Tensor

from hyenakit.ops.padding import reference, triton_backend
from hyenakit.ops.runtime.dispatch import Backend, Op


def padding(
    x: Tensor,
    segments: Tensor | None,
    length: int,
    dtype: torch.dtype,
    clean_gradient: bool = False,
    *,
    backend: str = "auto",
) -> Tensor:
    """x (batch, any, features) as a contiguous (batch, length, features) tensor of `dtype`.

    It is zero past the end of x, and where `segments`, as long as the shorter of the two, is -1.
    With `clean_gradient` the caller promises that the gradient is already zero there.
    """
    return _OP(backend, x, segments, length, dtype, clean_gradient)


_OP = Op(
    padding,
    triton=Backend(triton_backend.padding, triton_backend.refuses, triton_backend.slower),
    reference=Backend(reference.padding),
)
