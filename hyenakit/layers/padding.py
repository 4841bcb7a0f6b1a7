"""Masks and segments: checking them, and moving padding out of a causal mixer's way."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime.checks import PADDING, check_segments, check_tensor


def is_vmapped(x: Tensor) -> bool:
    """Whether `torch.func.vmap` gives `x` other values for each sample."""
    if torch.compiler.is_compiling():
        return False
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(x) and not functorch.is_batchedtensor(x):
        x = functorch.get_unwrapped(x)
    return functorch.is_batchedtensor(x)


def is_readable(x: Tensor) -> bool:
    """Whether the host may look at the values of `x`: not in a graph, and not under `vmap`."""
    if torch.compiler.is_compiling() or is_vmapped(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def surely(condition: bool) -> bool:
    """Whether it holds of all sizes that a compiled graph serves. An `if` would make two graphs."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(condition)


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
