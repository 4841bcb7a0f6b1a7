"""Attention in plain PyTorch, computed in at least float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit.ops.attention.blocks import attend_in_blocks
from hyenakit.ops.runtime.precision import working_dtype


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dropout: float, scale: float, **masking: Any
) -> Tensor:
    kernel = partial(_dense, dropout=dropout, scale=scale)
    return attend_in_blocks(kernel, q.to(working_dtype(q)), k, v, **masking).to(q.dtype)


def _dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, dropout: float, scale: float
) -> Tensor:
    groups = k.shape[2], q.shape[2] // k.shape[2]
    scores = torch.einsum("bihgd,bjhd->bhgij", scale * q.unflatten(2, groups), k).flatten(1, 2)
    weights = F.dropout(torch.softmax(scores + mask, dim=-1), dropout)
    return torch.einsum("bhgij,bjhd->bihgd", weights.unflatten(1, groups), v).flatten(2, 3)
