"""Keeping a row's documents apart where the ops cannot: in any function, and under `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from hyenakit.layers.padding import is_vmapped
from hyenakit.ops.runtime.checks import PADDING


def one_by_one(mix: Callable[..., Tensor], x: Tensor, segments: Tensor | None) -> Tensor:
    """`mix` of each document of (batch, length, d_model), in a call for each of their lengths."""
    if segments is None or x.numel() == 0:
        return mix(x)
    edges = F.pad(segments[:, 1:] != segments[:, :-1], (1, 1), value=True)
    real = segments != PADDING
    starts, lasts = ((e & real).flatten().nonzero() for e in (edges[:, :-1], edges[:, 1:]))
    lengths, rows = (lasts - starts + 1)[:, 0], x.flatten(0, 1)
    indices = [
        starts[lengths == n] + torch.arange(n, device=x.device) for n in lengths.unique().tolist()
    ]
    if not indices:
        return torch.zeros_like(x)
    y = torch.cat([mix(rows[index]).flatten(0, 1) for index in indices])
    places = torch.cat([index.flatten() for index in indices])
    return y.new_zeros(rows.shape).index_copy(0, places, y).view(x.shape)


def convolved(
    convolve: Callable[..., Tensor],
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    segments: Tensor | None,
) -> Tensor:
    """Call a convolution that has its weights already.

    The references read the documents' sizes, which under `vmap` may differ from sample to sample.
    """
    if segments is None or not is_vmapped(segments):
        return convolve(u, pre_gate=pre_gate, post_gate=post_gate, segments=segments)
    y = _by_halves(convolve, u if pre_gate is None else u * pre_gate, segments)
    return (y if post_gate is None else y * post_gate).where((segments != PADDING)[:, None], 0)


def _by_halves(convolve: Callable[..., Tensor], x: Tensor, segments: Tensor) -> Tensor:
    """Convolve each document of (batch, channels, length) alone, with shapes that ignore them.

    Any two positions lie in opposite halves of one aligned block, whose size is a power of two,
    and only the document at the middle of that block can hold both.
    """
    batch, channels, length = x.shape
    extra = (1 << max(length - 1, 0).bit_length()) - length
    segments = F.pad(segments, (0, extra), value=PADDING)
    documents = (segments != segments.roll(1, 1)).cumsum(1)[:, None]
    x = F.pad(x, (0, extra)).where((segments != PADDING)[:, None], 0)

    def blocks(z: Tensor, size: int) -> Tensor:
        return rearrange(z, "b c (n t) -> (b n) c t", t=size)

    def joined(z: Any) -> Tensor:
        return rearrange(z, "(b n) c t -> b c (n t)", b=batch)

    y, half = joined(convolve(blocks(x, 1))), 1
    while half < length:
        z, numbers = blocks(x, 2 * half), blocks(documents, 2 * half)
        middle = numbers == numbers[..., half : half + 1]
        left = torch.arange(2 * half, device=x.device) < half
        bias = convolve(x.new_zeros(1, channels, 1))
        for sources in (left, ~left):
            response = convolve(z.where(middle & sources, 0)) - bias
            y = y + joined(response.where(middle & ~sources, 0))
        half *= 2
    return y[..., :length]
