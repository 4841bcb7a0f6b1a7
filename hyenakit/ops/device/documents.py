"""Device functions that read the tables of `windows`, and the zeros that padding gets."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.signals import RUN, Signal, signal, store
from hyenakit.ops.device.toeplitz import CHUNK
from hyenakit.ops.runtime import checks
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.packing import windows
from hyenakit.ops.runtime.packing.windows import Chunks, Documents

_ALIGNMENT, _FIELDS = tl.constexpr(windows.ALIGNMENT), tl.constexpr(windows.FIELDS)
_PADDING = tl.constexpr(checks.PADDING)
_CLEARED_POSITIONS, _CLEARED_CHANNELS = tl.constexpr(1024), tl.constexpr(64)
_OUTPUTS = ("y", "grad_u", "grad_pre_gate", "grad_post_gate")


@triton.jit
def _entry(entry: tl.tensor, exists: tl.tensor) -> tl.tuple:
    fields = ()
    for field in tl.static_range(_FIELDS):
        fields += (tl.load(entry + field, mask=exists, other=0),)
    return fields


@triton.jit
def chunk_entries(
    chunks: Chunks, samples: tl.tensor, indices: tl.tensor, batch: int, count: int, slots: int
) -> tl.tuple:
    """The (windows, starts, ends) of chunks, counted from the first of the longest sample.

    All are vectors. As a column of a tile, each would be loaded once for every column of a thread.
    """
    exists = (samples < batch) & (indices >= 0) & (indices < count)
    lasts = chunks.table + (samples.to(tl.int64) * slots + (count - 1)) * _FIELDS
    return _entry(lasts + indices.to(tl.int64) * -_FIELDS, exists)


@triton.jit
def chunk_place(samples: tl.tensor, channel: int, entries: tl.tuple, length: int) -> tl.tuple:
    """The `place` of a tile that has a row for each of `chunk_entries`."""
    windows, starts, ends = entries
    window = windows[:, None], starts[:, None], ends[:, None]
    return document_place(samples[:, None], channel, window, tl.arange(0, CHUNK)[None, :], length)


@triton.jit
def document_entry(documents: Documents, index: int) -> tl.tuple:
    """The (sample, start, end) of one of the run's documents."""
    return _entry(documents.table + (tl.load(documents.run) + index) * _FIELDS, True)


@triton.jit
def document_place(
    samples: tl.tensor, channel: int, window: tl.tuple, positions: tl.tensor, length: int
) -> tl.tuple:
    """The `place` of `positions` in a window: (its first position, its document's start, end)."""
    origin = (window[0] & -_ALIGNMENT) // _ALIGNMENT * _ALIGNMENT  # The compiler sees a multiple.
    runs = positions // RUN * RUN
    own = _first_bits(window[2] - origin - runs) - _first_bits(window[1] - origin - runs)
    return samples, channel, positions, (own != 0) & (positions < length - origin), own, origin


@triton.jit
def _first_bits(count: tl.tensor) -> tl.tensor:
    """A mask of the first `count` positions of a run."""
    return (tl.full((), 1, tl.int32) << tl.minimum(tl.maximum(count, 0), RUN)) - 1


def clear_padding(segments: Tensor | None, io: dict[str, Any]) -> None:
    """Write zeros at the padding of the outputs in `io`. No window leads a kernel there."""
    if segments is None:
        return
    batch, channels, length = io["u"].shape
    blocks = ceil_div(length, _CLEARED_POSITIONS.value), ceil_div(channels, _CLEARED_CHANNELS.value)
    segments, programs = segments.long().contiguous(), batch * blocks[0] * blocks[1]
    for output in (io.get(name) for name in _OUTPUTS):
        if output is not None:
            launch(_clear, programs, output.device, signal(output), segments, channels, length)


@triton.jit(do_not_specialize=["channels"])
def _clear(output: Signal, segments: tl.tensor, channels: int, length: int) -> None:
    groups, blocks = tl.cdiv(channels, _CLEARED_CHANNELS), tl.cdiv(length, _CLEARED_POSITIONS)
    first, rest = tl.program_id(0) % groups * _CLEARED_CHANNELS, tl.program_id(0) // groups
    sample = (rest // blocks).to(tl.int64)
    positions = rest % blocks * _CLEARED_POSITIONS + tl.arange(0, _CLEARED_POSITIONS)
    padding = tl.load(segments + sample * length + positions, positions < length, 0) == _PADDING
    if tl.max(padding.to(tl.int32)) > 0:
        for channel in range(first, tl.minimum(first + _CLEARED_CHANNELS, channels)):
            store(output, (sample, channel, positions, padding), tl.zeros_like(positions))
