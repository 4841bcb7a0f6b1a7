"""Argument checks that ops share. Each error names the argument, what it got and what works."""

from typing import Any

import torch
from torch import Tensor

PADDING = -1  # In `segments`.


def check_tensor(
    name: str,
    x: Tensor,
    like: Tensor | None = None,
    *,
    kind: str = "floating-point",
    **sizes: int | None,
) -> None:
    """Check that `x` is a tensor of this `kind` on the device of `like`.

    `sizes` names its dimensions in order; a size of None is free.
    `kind` is "floating-point", "floating-point or complex", "integer" or "any".
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    found = (
        "complex" if x.is_complex() else "floating-point" if x.is_floating_point() else "integer"
    )
    if kind != "any" and found not in kind:
        raise TypeError(f"{name} must be {kind}, got {x.dtype}")
    if x.ndim != len(sizes) or any(
        want is not None and want != got for want, got in zip(sizes.values(), x.shape, strict=True)
    ):
        shape = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in sizes.items())
        raise ValueError(f"{name} must have shape ({shape}), got {tuple(x.shape)}")
    if like is not None:
        check_device(name, x, like)


def check_device(name: str, x: Tensor | None, like: Tensor) -> None:
    if x is not None and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the input, got {x.device}")


def check_optional(name: str, x: Tensor | None, like: Tensor, **expected: Any) -> None:
    """`check_tensor` for an argument that may be None."""
    if x is not None:
        check_tensor(name, x, like, **expected)


def check_segments(segments: Tensor | None, like: Tensor, **sizes: int) -> None:
    check_optional("segments", segments, like, kind="integer", **sizes)
    if segments is not None and segments.dtype == torch.bool:
        raise TypeError("segments must be integer, got torch.bool; pass torch.where(mask, 0, -1)")
