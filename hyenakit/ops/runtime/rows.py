"""What `linear` and `swiglu` ask of their arguments. The leading dimensions of x are its rows."""

from torch import Tensor


def check_rows(x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x))}")
    if x.ndim == 0:
        raise ValueError("x must have shape (..., width), got ()")


def count_rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]
