"""Rotary positions (Su et al., 2021)."""

import torch
from torch import Tensor

from hyenakit.ops.runtime.operators import operator


def rotate(
    q: Tensor, k: Tensor, base: float, starts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Turn each pair of channels (i, i + head_dim / 2) by position * base ** (-2 i / head_dim).

    q and k are (batch, length, heads, head_dim), and each row's positions count from `starts`
    or zero. The angles are formed in float64, so that late positions are as exact as early ones.
    """
    length, half = q.shape[1], q.shape[3] // 2
    positions = torch.arange(length, device=q.device)
    if starts is not None:
        positions = positions + starts[:, None]
    cos, sin = _tables(positions, base, half, q.dtype)
    q, k = (torch.addcmul(x * cos, x.roll(half, dims=-1), sin) for x in (q, k))
    return q, k


@operator("rotary_tables")
def _tables(positions: Tensor, base: float, half: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An operator, or the compiler would take the cosines anew for every sample and head."""
    device = positions.device
    if device.type == "mps":  # Apple's GPUs have no float64.
        positions = positions.cpu()
    exponents = torch.arange(half, device=positions.device, dtype=torch.float64) / -half
    angles = positions[..., None, None] * base**exponents
    cos, sin = (table.to(dtype).to(device) for table in (angles.cos(), angles.sin()))
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


@_tables.register_fake
def _empty_tables(
    positions: Tensor, base: float, half: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty(*positions.shape, 1, 2 * half, dtype=dtype)
    return cos, torch.empty_like(cos)
