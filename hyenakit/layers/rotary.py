"""Rotary positions (Su et al., 2021)."""

import torch
from torch import Tensor

from hyenakit.ops.precision import working_dtype


def rotate(
    q: Tensor, k: Tensor, base: float, starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Turn each pair of channels (i, i + head_dim / 2) by position * base ** (-2 i / head_dim).

    q and k are (batch, length, heads, head_dim), and each row's positions count from `starts`
    or zero. The angles are never formed in half precision.
    """
    length, half, dtype = q.shape[1], q.shape[3] // 2, working_dtype(q)
    positions = torch.arange(length, device=q.device, dtype=dtype)
    if starts is not None:
        positions = positions + starts[:, None]
    frequencies = base ** (torch.arange(half, device=q.device, dtype=dtype) / -half)
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    cos, sin = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
    q, k = (torch.addcmul(x * cos, x.roll(half, dims=-1), sin) for x in (q, k))
    return q, k
