"""Where the tiles of `modal_conv`'s kernels lie: in whole samples, or in packed documents.

Packed, a sample is its series of `Chunks`, and the scan drops the state between two documents.
`at` names a tile as (group of samples, tile along them, channel).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hyenakit.ops.device.documents import chunk_entries, chunk_place
from hyenakit.ops.device.toeplitz import CHUNK
from hyenakit.ops.modal_conv.modes import load_pairs, store_pairs
from hyenakit.ops.modal_conv.scan import ROWS, STRETCH, STRETCHES, chunk_in_stretch, where_linked
from hyenakit.ops.runtime.packing.windows import Chunks


class Shape(NamedTuple):
    batch: int
    channels: int
    length: int
    reals: int
    slots: int  # Of a sample in the table of chunks.
    chunks: int  # That the kernel walks along a sample.
    end: int  # The position whose chunk the last state enters.
    tiles: int  # Along a group.


@triton.jit
def shape_of(
    chunks: "Chunks | None", sizes: tl.tuple, stop: int | None, SAMPLES: tl.constexpr
) -> Shape:
    batch, channels, length, reals, slots = sizes
    if chunks is None:
        count, end = tl.cdiv(length, CHUNK), length if stop is None else stop
    else:
        count = tl.load(chunks.longest)
        end = count * CHUNK - 1
    tiles = tl.cdiv(count, ROWS // SAMPLES)
    return Shape(batch, channels, length, reals, slots, count, end, tiles)


@triton.jit
def _first_chunks(tile: int, stretches: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    return (tile * (STRETCHES // SAMPLES) + stretches // SAMPLES) * STRETCH


@triton.jit
def row_chunks(tile: int, SAMPLES: tl.constexpr) -> tl.tensor:
    """Which of its sample's chunks each row holds."""
    return _first_chunks(tile, tl.arange(0, ROWS) % STRETCHES, SAMPLES) + chunk_in_stretch()


@triton.jit
def _entries(chunks: Chunks, samples: tl.tensor, indices: tl.tensor, shape: Shape) -> tl.tuple:
    return chunk_entries(chunks, samples, indices, shape.batch, shape.chunks, shape.slots)


@triton.jit
def place_of(
    chunks: "Chunks | None", at: tl.tuple, shape: Shape, SAMPLES: tl.constexpr
) -> tl.tuple:
    group, tile, channel = at
    samples, indices = group * SAMPLES + tl.arange(0, ROWS) % SAMPLES, row_chunks(tile, SAMPLES)
    if chunks is None:
        samples, positions = samples[:, None], indices[:, None] * CHUNK + tl.arange(0, CHUNK)
        return samples, channel, positions, (samples < shape.batch) & (positions < shape.length)
    else:
        entries = _entries(chunks, samples, indices, shape)
        return chunk_place(samples, channel, entries, shape.length)


@triton.jit
def within_documents(
    added: tl.tuple,
    chunks: "Chunks | None",
    at: tl.tuple,
    shape: Shape,
    SAMPLES: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """What each chunk adds, for a scan that passes nothing out of a document."""
    if chunks is None:
        return added
    else:
        samples = at[0] * SAMPLES + tl.arange(0, ROWS) % SAMPLES
        windows, starts, ends = _entries(chunks, samples, row_chunks(at[1], SAMPLES), shape)
        goes_on = windows > starts if REVERSE else windows + CHUNK < ends
        links = tl.sum(goes_on.to(tl.int64) << tl.arange(0, ROWS))
        return where_linked(links, added, ROWS) + (links,)  # noqa: RUF005


@triton.jit
def keep(
    kept: tl.tensor,
    entering: tl.tuple,
    chunks: "Chunks | None",
    at: tl.tuple,
    shape: Shape,
    SAMPLES: tl.constexpr,
) -> None:
    """Keep the states that enter a tile's stretches, for the backward pass."""
    STATE: tl.constexpr = 2 * entering[0].shape[0]
    if chunks is None:
        tl.store(kept + _by_tile(at, shape, SAMPLES, STATE), tl.join(entering[0], entering[1]))
    else:
        offsets, nonzero = _by_position(chunks, at, shape, SAMPLES)
        store_pairs(kept + offsets, nonzero, shape.reals, entering)


@triton.jit
def recall(
    kept: tl.tensor,
    chunks: "Chunks | None",
    at: tl.tuple,
    shape: Shape,
    SAMPLES: tl.constexpr,
    STATE: tl.constexpr,
) -> tl.tuple:
    if chunks is None:
        return tl.load(kept + _by_tile(at, shape, SAMPLES, STATE)).split()
    else:
        offsets, nonzero = _by_position(chunks, at, shape, SAMPLES)
        return load_pairs(kept + offsets, nonzero, shape.reals, STATE)


@triton.jit
def _by_tile(at: tl.tuple, shape: Shape, SAMPLES: tl.constexpr, STATE: tl.constexpr) -> tl.tensor:
    """Every stretch has a place, in the order of the threads."""
    group, tile, channel = at
    index = (channel * tl.cdiv(shape.batch, SAMPLES) + group) * shape.tiles + tile
    offsets = tl.arange(0, STATE * STRETCHES).reshape(STATE // 2, STRETCHES, 2)
    return tl.cast(index, tl.int64) * (STATE * STRETCHES) + offsets


@triton.jit
def _by_position(chunks: Chunks, at: tl.tuple, shape: Shape, SAMPLES: tl.constexpr) -> tl.tuple:
    """Only a stretch that continues a document has a state, and those start a chunk apart."""
    group, tile, channel = at
    stretches = tl.arange(0, STRETCHES)
    samples = group * SAMPLES + stretches % SAMPLES
    windows, starts, _ = _entries(chunks, samples, _first_chunks(tile, stretches, SAMPLES), shape)
    rows = tl.cast(channel, tl.int64) * shape.batch + samples
    index = rows * tl.cdiv(shape.length, CHUNK) + windows // CHUNK
    return index[None, :] * shape.reals, (windows > starts)[None, :]
