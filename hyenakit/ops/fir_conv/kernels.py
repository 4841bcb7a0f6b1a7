"""The kernels of `fir_conv`: a short filter as two Toeplitz blocks on tensor cores.

A tile's rows are consecutive chunks of WIDTH positions, running on from one sample into the next.
With `halo` the HALO >= taps positions before each chunk,

    y = x @ own + halo @ before.

The halo is loaded a second time, from cache. A program keeps one channel's blocks and loops over
tiles. The backward pass is the same with the halo after each chunk, and sums x.T @ grad for the
filter as it goes. Memory bounds both up to 64 taps, and beyond that the L2 cache does.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.arithmetic import rounded
from hyenakit.ops.signals import Signals, gated, load, load_gated, store, store_input_grads
from hyenakit.ops.toeplitz import filter_scale, lag_sums, optional_scalar, toeplitz_block


class Filter(NamedTuple):
    k: Tensor  # (channels, taps), contiguous
    skip: Tensor | None
    bias: Tensor | None


@triton.jit
def _load_filter(weights: Filter, channel: int, taps: int, HALO: tl.constexpr) -> tl.tuple:
    k, skip = weights.k + channel * taps, optional_scalar(weights.skip, channel)
    return k, taps, skip, filter_scale(k, taps, skip, HALO)


@triton.jit
def _rows(
    step: int, channel: int, batch: int, length: int, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Each row's sample and first position, and its end: 0 for rows past the last sample."""
    rows, chunks = step * ROWS + tl.arange(0, ROWS)[:, None], tl.cdiv(length, WIDTH)
    samples = rows // chunks
    return samples, channel, rows % chunks * WIDTH, tl.where(samples < batch, length, 0)


@triton.jit
def _place(rows: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    samples, channel, starts, ends = rows
    positions = starts + (FIRST + tl.arange(0, WIDTH)[None, :])
    return samples, channel, positions, (positions >= 0) & (positions < ends)


@triton.jit
def _input(io: Signals, place: tl.tuple) -> tl.tensor:
    return gated(load(io.u, place), io.pre_gate, place)


@triton.jit(do_not_specialize=["channels", "batch", "taps", "steps", "tiles"])
def forward(
    io: Signals,
    weights: Filter,
    batch: int,
    channels: int,
    length: int,
    taps: int,
    steps: int,
    tiles: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALO: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    dtype: tl.constexpr = io.u.data.dtype.element_ty
    k = _load_filter(weights, channel, taps, HALO)
    own = toeplitz_block(k, 0, WIDTH, WIDTH, dtype)
    before = toeplitz_block(k, HALO, HALO, WIDTH, dtype)
    scale, bias = k[3], optional_scalar(weights.bias, channel)
    for step in tl.range(part * steps, tl.minimum((part + 1) * steps, tiles), num_stages=STAGES):
        rows = _rows(step, channel, batch, length, ROWS, WIDTH)
        place = _place(rows, 0, WIDTH)
        y = tl.dot(_input(io, _place(rows, -HALO, HALO)), before, tl.dot(_input(io, place), own))
        store(io.y, place, gated(y * scale + bias, io.post_gate, place))


@triton.jit(do_not_specialize=["channels", "batch", "taps", "steps", "tiles"])
def backward(
    io: Signals,
    weights: Filter,
    grad_weights: tl.tensor,
    batch: int,
    channels: int,
    length: int,
    taps: int,
    steps: int,
    tiles: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALO: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`grad_weights` is (parts, channels, taps + 1): the taps' gradients, then the bias's."""
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    dtype: tl.constexpr = io.u.data.dtype.element_ty
    k = _load_filter(weights, channel, taps, HALO)
    own = toeplitz_block(k, 0, WIDTH, WIDTH, dtype)
    after = toeplitz_block(k, WIDTH, WIDTH, HALO, dtype)
    grad_own, grad_after = tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((WIDTH, HALO), tl.float32)
    grad_bias = tl.zeros((ROWS,), tl.float32)
    for step in tl.range(part * steps, tl.minimum((part + 1) * steps, tiles), num_stages=STAGES):
        rows = _rows(step, channel, batch, length, ROWS, WIDTH)
        place, ahead = _place(rows, 0, WIDTH), _place(rows, WIDTH, HALO)
        x, factors = load_gated(io.u, io.pre_gate, place)
        grad = load_gated(io.grad_y, io.post_gate, place)[0]
        grad_ahead = load_gated(io.grad_y, io.post_gate, ahead)[0]
        grad_x = tl.dot(grad_ahead, after.T, tl.dot(grad, own.T)) * k[3]
        store_input_grads(io, place, rounded(grad_x, dtype), factors)
        grad_own, grad_after = tl.dot(x.T, grad, grad_own), tl.dot(x.T, grad_ahead, grad_after)
        if weights.bias is not None:
            grad_bias += tl.sum(grad.to(tl.float32), 1)
    lags = tl.arange(0, HALO)
    grad_weights += tl.program_id(0) * (taps + 1)
    grad_k = lag_sums(grad_own, 0, lags) + lag_sums(grad_after, WIDTH, lags)
    tl.store(grad_weights + lags, grad_k, mask=lags < taps)
    tl.store(grad_weights + taps, tl.sum(grad_bias))
