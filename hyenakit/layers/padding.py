"""Moving each row's real positions to its start, where padding cannot reach a causal mixer."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.checks import check_tensor


def as_mask(mask: Any, like: Tensor) -> Tensor:
    """Check a mask for the (batch, length, ...) tensor `like`, and make it boolean."""
    check_tensor("mask", mask, like, kind="any", batch=like.shape[0], length=like.shape[1])
    return mask != 0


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
