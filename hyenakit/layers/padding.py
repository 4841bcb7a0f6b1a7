"""Masks and segments: checking them, and moving padding out of a causal mixer's way."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.layers.streaming import is_readable
from hyenakit.ops.runtime.checks import PADDING, check_segments, check_tensor


def as_mask(mask: Any, like: Tensor) -> Tensor:
    """Check a mask for the (batch, length, ...) tensor `like`, and make it boolean."""
    check_tensor("mask", mask, like, kind="any", batch=like.shape[0], length=like.shape[1])
    if mask.is_floating_point() and is_readable(mask) and (mask < 0).any():
        raise ValueError(
            "mask must be 1 at real positions and 0 at padding, but has negative values; "
            "for an additive mask, pass mask == 0"
        )
    return mask != 0


def as_segments(mask: Any, segments: Any, like: Tensor) -> Tensor | None:
    """Check whichever of the two is given, and return it as segments."""
    if mask is not None and segments is not None:
        raise ValueError("pass mask or segments, not both; in segments, -1 marks padding")
    if mask is not None:
        return torch.where(as_mask(mask, like), 0, PADDING)
    check_segments(segments, like, batch=like.shape[0], length=like.shape[1])
    return None if segments is None else segments.long()


def zero_padded(x: Tensor, real: Tensor, gradient_too: bool = True) -> Tensor:
    """`x` (batch, length, features) where `real` (batch, length, 1), and elsewhere zero.

    Without `gradient_too`, the caller promises that the gradient is already zero there.
    """
    if torch.compiler.is_compiling() or x.shape[-1] * x.itemsize % torch.int64.itemsize:
        return x.where(real, 0)
    return _WhereInWords.apply(x, real, gradient_too)


class _WhereInWords(torch.autograd.Function):
    """`where` on 64-bit words. On a GPU its time follows the count of elements, not of bytes."""

    @staticmethod
    def forward(x: Tensor, real: Tensor, gradient_too: bool) -> Tensor:
        if not x.is_contiguous() or x.storage_offset() or x.numel() == 0:
            return x.where(real, 0)
        y, words = torch.empty_like(x), x.view(torch.int64)
        torch.where(real, words, words.new_zeros(()), out=y.view(torch.int64))
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
        _, real, ctx.gradient_too = inputs
        ctx.save_for_backward(real)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return zero_padded(grad, *ctx.saved_tensors) if ctx.gradient_too else grad, None, None


def real_first(x: Tensor, mask: Tensor) -> Tensor:
    """Each row of (batch, length, ...) with its real positions in order, and then zeros."""
    real, order = mask.to(torch.uint8).sort(dim=1, descending=True, stable=True)
    return _pick(x, order, real.bool())


def put_back(y: Tensor, mask: Tensor) -> Tensor:
    """Undo `real_first`, with zeros at the padding."""
    return _pick(y, (mask.cumsum(1) - 1).clamp(min=0), mask)


def _pick(x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
    features = (..., *[None] * (x.ndim - 2))
    return x.gather(1, positions[features].expand_as(x)).masked_fill(~real[features], 0)
