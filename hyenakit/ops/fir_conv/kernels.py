"""The kernels of `fir_conv`: a short filter as a few Toeplitz blocks on tensor cores.

Samples are cut into stretches, and a tile's rows are one chunk of 64 positions from each of ROWS
stretches. A program keeps one channel's blocks and walks along its stretches, holding on to the
last BLOCKS = ceil(taps / 64) tiles:

    y[c] = x[c] @ block[0] + x[c - 1] @ block[1] + ...

The backward pass walks the other way, and sums x[c].T @ grad[c + m] for block m as it goes.
Memory bounds both: only the few chunks where stretches meet are read twice.

Packed documents come as `Chunks`, with BLOCKS empty ones between them that no tap reaches across.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import pinned, rounded
from hyenakit.ops.device.documents import chunk_entries, chunk_place
from hyenakit.ops.device.signals import Signals, gated, load_gated, store, store_input_grads
from hyenakit.ops.device.toeplitz import (
    CHUNK,
    filter_scale,
    lag_sums,
    optional_scalar,
    toeplitz_block,
)
from hyenakit.ops.runtime.packing.windows import Chunks


class Filter(NamedTuple):
    k: Tensor  # (channels, taps), contiguous
    skip: Tensor | None
    bias: Tensor | None


@triton.jit
def _load_blocks(
    weights: Filter, channel: int, taps: int, BLOCKS: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """The BLOCKS + 1 Toeplitz blocks, and the scale that they are to be multiplied by."""
    k, skip = weights.k + channel * taps, optional_scalar(weights.skip, channel)
    scale, blocks = filter_scale(k, taps, skip, BLOCKS * CHUNK), ()
    for m in tl.static_range(BLOCKS + 1):
        blocks += (toeplitz_block((k, taps, skip, scale), m * CHUNK, dtype),)
    return blocks, scale


@triton.jit
def _stretches(
    chunks: "Chunks | None", shape: tl.tuple, steps: int, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's samples, its channel and its rows' first chunks; and its steps."""
    batch, channels, length, slots = shape
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    rows, per_sample = part * ROWS + tl.arange(0, ROWS), tl.cdiv(length, steps * CHUNK)
    count = 0
    if chunks is not None:
        count = tl.load(chunks.longest)
        steps = tl.cdiv(count, per_sample)
    limits = batch, length, count, slots
    return (rows // per_sample, channel, rows % per_sample * steps, limits), steps


@triton.jit
def _place(chunks: "Chunks | None", stretches: tl.tuple, step: int) -> tl.tuple:
    samples, channel, firsts, limits = stretches
    batch, length, count, slots = limits
    if chunks is None:
        positions = firsts[:, None] * CHUNK + (tl.arange(0, CHUNK)[None, :] + step * CHUNK)
        ends = tl.where(samples < batch, length, 0)[:, None]
        return samples[:, None], channel, positions, (positions >= 0) & (positions < ends)
    else:
        entries = chunk_entries(chunks, samples, firsts + step, batch, count, slots)
        return chunk_place(samples, channel, entries, length)


@triton.jit
def _all_but_last(tiles: tl.tuple) -> tl.tuple:
    """Triton loads nothing ahead in a loop that hands a value on untouched, hence `pinned`."""
    kept = (tiles[0],)
    for m in tl.static_range(1, len(tiles) - 1):
        kept += (pinned(tiles[m]),)
    return kept


@triton.jit(do_not_specialize=["channels", "batch", "taps", "steps", "slots"])
def fir_forward(
    io: Signals,
    chunks: "Chunks | None",
    weights: Filter,
    batch: int,
    channels: int,
    length: int,
    taps: int,
    steps: int,
    slots: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    stretches, steps = _stretches(chunks, (batch, channels, length, slots), steps, ROWS)
    blocks, scale = _load_blocks(weights, stretches[1], taps, BLOCKS, io.u.data.dtype.element_ty)
    bias, earlier = optional_scalar(weights.bias, stretches[1]), ()
    for m in tl.static_range(BLOCKS):
        earlier += (load_gated(io.u, io.pre_gate, _place(chunks, stretches, -1 - m))[0],)
    for step in tl.range(steps, num_stages=STAGES):
        place = _place(chunks, stretches, step)
        x = (load_gated(io.u, io.pre_gate, place)[0],) + earlier  # noqa: RUF005
        y = tl.zeros((ROWS, CHUNK), tl.float32)
        for m in tl.static_range(BLOCKS + 1):
            y = tl.dot(x[m], blocks[m], y)
        store(io.y, place, gated(y * scale + bias, io.post_gate, place))
        earlier = _all_but_last(x)


@triton.jit(do_not_specialize=["channels", "batch", "taps", "steps", "slots"])
def fir_backward(
    io: Signals,
    chunks: "Chunks | None",
    weights: Filter,
    grad_weights: tl.tensor,
    batch: int,
    channels: int,
    length: int,
    taps: int,
    steps: int,
    slots: int,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`grad_weights` has a row for each part: the (channels, taps) gradient, then the bias's."""
    stretches, steps = _stretches(chunks, (batch, channels, length, slots), steps, ROWS)
    blocks, scale = _load_blocks(weights, stretches[1], taps, BLOCKS, io.u.data.dtype.element_ty)
    later, grad_blocks = (), (tl.zeros((CHUNK, CHUNK), tl.float32),)
    for m in tl.static_range(BLOCKS):
        later += (load_gated(io.grad_y, io.post_gate, _place(chunks, stretches, steps + m))[0],)
        grad_blocks += (tl.zeros((CHUNK, CHUNK), tl.float32),)
    grad_bias = tl.zeros((ROWS,), tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        place = _place(chunks, stretches, steps - 1 - step)
        x, factors = load_gated(io.u, io.pre_gate, place)
        grads = (load_gated(io.grad_y, io.post_gate, place)[0],) + later  # noqa: RUF005
        grad_x, sums = tl.zeros((CHUNK, ROWS), tl.float32), ()
        for m in tl.static_range(BLOCKS + 1):
            grad_x = tl.dot(blocks[m], grads[m].T, grad_x)
        store_input_grads(io, place, rounded(grad_x * scale, x.dtype).T, factors)
        for m in tl.static_range(BLOCKS + 1):
            sums += (tl.dot(x.T, grads[m], grad_blocks[m]),)
        if weights.bias is not None:
            grad_bias += tl.sum(grads[0].to(tl.float32), 1)
        later, grad_blocks = _all_but_last(grads), sums

    grad_weights += tl.program_id(0) // channels * channels * (taps + 1)
    grad_taps = grad_weights + stretches[1] * taps
    for m in tl.static_range(BLOCKS):
        lags = tl.arange(0, CHUNK)
        grad_k = lag_sums(grad_blocks[m], lags) + lag_sums(grad_blocks[m + 1], lags - CHUNK)
        tl.store(grad_taps + m * CHUNK + lags, grad_k, mask=lags + m * CHUNK < taps)
    tl.store(grad_weights + channels * taps + stretches[1], tl.sum(grad_bias))
