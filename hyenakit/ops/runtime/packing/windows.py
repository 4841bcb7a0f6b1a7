"""Tables that lead kernels to packed documents where they lie, built on the device.

A kernel reaches a document through windows: runs of positions that start on a multiple of
ALIGNMENT, so that loads stay wide, and in which whatever is not the document's reads as zero.
Neighbours' windows overlap, but they share no arithmetic. A table has room for the most documents
that a row can hold, so its shape, and every grid, follow from the shape of `segments` alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.runtime.convolution import CHUNK
from hyenakit.ops.runtime.operators import operator
from hyenakit.ops.runtime.packing.documents import document_bounds, running_count

ALIGNMENT = 16
FIELDS = 3  # Of a table's entry.


class Chunks(NamedTuple):
    """Each sample's documents as a series of windows of one chunk.

    An entry is (the window's first position, its document's start, its end), and zero if empty.
    Entries run from a sample's last chunk to its first, and kernels align samples at their ends.
    """

    table: Tensor  # (batch, slots, FIELDS), int32
    longest: Tensor  # (): the most chunks in any sample, and at least 1


class Documents(NamedTuple):
    """Documents that each fit in one window of a given size."""

    table: Tensor  # (batch * length, FIELDS), int32: each document's sample, start and end
    run: Tensor  # (2,), int64: the first entry that is meant, and how many


def chunk_operands(segments: Tensor | None, gap: int = 0) -> tuple[Tensor | None, ...]:
    """Segments and their `Chunks`, with `gap` empty ones between two documents, for an operator."""
    if segments is None or segments.numel() == 0:
        return None, None, None
    return segments, *_chunks(segments, gap)


def chunks_of(table: Tensor | None, count: Tensor | None) -> Chunks | None:
    """The tuple that an operator had to take apart."""
    return None if table is None or count is None else Chunks(table, count)


def slots(chunks: Chunks | None) -> int:
    return 0 if chunks is None else chunks.table.shape[1]


@operator("document_chunks")
def _chunks(segments: Tensor, gap: int) -> tuple[Tensor, Tensor]:
    starts, ends = document_bounds(segments)
    positions = torch.arange(segments.shape[1], dtype=torch.int32, device=segments.device)
    windows = positions - (positions - (starts & -ALIGNMENT)) % CHUNK
    opens = (positions == torch.maximum(windows, starts)) & (positions < ends)
    taken = running_count(opens * (1 + gap * (positions == starts)) if gap else opens)
    table, _ = _empty_chunks(segments, gap)
    # Positions that open no window all write to the last slot, which no kernel reads.
    index = torch.where(opens, taken[:, -1:] - taken, -1)
    entries = torch.stack([windows, starts, ends], -1)
    table.zero_().scatter_(1, (index % table.shape[1])[..., None].expand_as(entries), entries)
    return table, (index.amax().clamp(min=0) + 1).int()


@_chunks.register_fake
def _empty_chunks(segments: Tensor, gap: int) -> tuple[Tensor, Tensor]:
    batch, length = segments.shape
    table = segments.new_empty(batch, length * (1 + gap) + 1, FIELDS, dtype=torch.int32)
    return table, table.new_empty(())


def document_operands(
    segments: Tensor | None, smallest: int, sizes: int
) -> tuple[Tensor | None, ...]:
    """Segments, their table of `Documents`, and its run for each of `sizes` doubling windows."""
    if segments is None or segments.numel() == 0:
        return None, None, None
    return segments, *_by_size(segments, smallest, sizes)


@operator("documents_by_size")
def _by_size(segments: Tensor, smallest: int, sizes: int) -> tuple[Tensor, Tensor]:
    starts, ends = document_bounds(segments)
    batch, length, device = *segments.shape, segments.device
    opens = (torch.arange(length, device=device) == starts) & (ends > 0)
    widths = torch.where(opens, ends - (starts & -ALIGNMENT), torch.iinfo(torch.int32).max)
    widths, order = widths.flatten().sort(stable=True)
    samples = torch.arange(batch, dtype=torch.int32, device=device)[:, None].expand_as(starts)
    table = torch.stack([samples, starts, ends], -1).flatten(0, 1).index_select(0, order)
    limits = smallest * 2 ** torch.arange(sizes, dtype=torch.int32, device=device)
    last = torch.searchsorted(widths, limits, right=True)
    counts = last.diff(prepend=last.new_zeros(1))
    return table, torch.stack([last - counts, counts], -1)


@_by_size.register_fake
def _empty_documents(segments: Tensor, smallest: int, sizes: int) -> tuple[Tensor, Tensor]:
    table = segments.new_empty(segments.numel(), FIELDS, dtype=torch.int32)
    return table, segments.new_empty(sizes, 2, dtype=torch.int64)
