"""Where the documents of a (batch, length) tensor of segments lie, found on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.runtime.checks import PADDING
from hyenakit.ops.runtime.operators import operator


class Span(NamedTuple):
    """One document of each sample, as two (batch, 1) tensors. Where there is none, it is empty."""

    start: Tensor
    end: Tensor


def running_count(x: Tensor) -> Tensor:
    """A cumulative sum that runs on from row to row, which on a GPU is several times faster."""
    return x.flatten().cumsum(0, dtype=torch.int64).view(x.shape)


@operator("document_bounds")
def document_bounds(segments: Tensor) -> tuple[Tensor, Tensor]:
    """Where each position's document starts and ends. Padding ends at 0, so it is empty."""
    segments = segments.long().contiguous()
    runs = running_count(segments != segments.roll(1, dims=1))
    starts = torch.searchsorted(runs, runs, out_int32=True)
    ends = torch.searchsorted(runs, runs, out_int32=True, right=True)
    return starts, ends.masked_fill_(segments == PADDING, 0)


@document_bounds.register_fake
def _empty_bounds(segments: Tensor) -> tuple[Tensor, Tensor]:
    starts = segments.new_empty(segments.shape, dtype=torch.int32)
    return starts, torch.empty_like(starts)


def first_and_last(segments: Tensor) -> tuple[Span, Span]:
    _, ends = document_bounds(segments)
    first, last = (x.argmax(1, keepdim=True) for x in (ends.sign(), ends))
    return Span(first, ends.gather(1, first)), Span(last, ends.gather(1, last))


def moved_into(document: Span, response: Tensor, post_gate: Tensor | None) -> Tensor:
    """Move a response from position 0 to the start of `document`, cut it at the end, gate it."""
    positions = torch.arange(response.shape[-1], device=response.device)
    outside = ((positions < document.start) | (positions >= document.end))[:, None]
    lags = (positions - document.start).clamp(min=0)
    moved = response.gather(2, lags[:, None].expand_as(response))
    if post_gate is not None:
        moved = moved * post_gate.masked_fill(outside, 0)
    return moved.masked_fill(outside, 0)
