"""The kernels of one position. With x = pre_gate * u:

    fir_step:    window = [history, x];  y = sum_j k[j] * window[-1 - j];  history = window[1:]
    modal_step:  state = exp(log_poles) * state + x;  y = Re sum_n residues[n] * state[n]

A program takes one channel of SAMPLES samples, as a (SAMPLES, WIDTH) tile with COLUMNS in use.
GROUP consecutive channels share a row of the filter. Memory bounds both kernels: the state is
read once and written once, in place.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.signals import Signals, gated, load, store


@triton.jit
def _place(batch: int, channels: int, SAMPLES: tl.constexpr) -> tl.tuple:
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    samples = part * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    return samples, channel, 0, samples < batch


@triton.jit
def _rows(state: tl.tensor, place: tl.tuple, channels: int, SIZE: tl.constexpr) -> tl.tensor:
    return state + (place[0].to(tl.int64) * channels + place[1]) * SIZE


@triton.jit
def _overwrite(
    pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, counts: tl.tensor, place: tl.tuple
) -> None:
    if counts is not None:
        mask &= tl.load(counts + place[0], mask=place[3], other=0) != 0
    tl.debug_barrier()  # One thread may write what another has yet to read.
    tl.store(pointers, values, mask=mask)


@triton.jit
def _finish(io: Signals, place: tl.tuple, y: tl.tensor, x: tl.tensor, skip: tl.tensor) -> None:
    if skip is not None:
        y += tl.load(skip + place[1]).to(tl.float32) * x
    store(io.y, place, gated(y, io.post_gate, place))


@triton.jit(do_not_specialize=["batch", "channels"])
def fir_step(
    io: Signals,
    history: tl.tensor,
    counts: tl.tensor,
    k: tl.tensor,
    skip: tl.tensor,
    bias: tl.tensor,
    batch: int,
    channels: int,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    place, columns = _place(batch, channels, SAMPLES), tl.arange(0, WIDTH)[None, :]
    x = gated(load(io.u, place).to(tl.float32), io.pre_gate, place)
    pointers = _rows(history, place, channels, COLUMNS - 1) + columns
    window = tl.load(pointers, mask=place[3] & (columns < COLUMNS - 1), other=0.0)
    window = tl.where(columns == COLUMNS - 1, x, window)
    _overwrite(pointers - 1, window, place[3] & (columns > 0) & (columns < COLUMNS), counts, place)

    last_tap = k + (place[1] // GROUP + 1) * COLUMNS - 1
    taps = tl.load(last_tap - columns, mask=columns < COLUMNS, other=0.0).to(tl.float32)
    y = tl.sum(window * taps, 1, keep_dims=True)
    if bias is not None:
        y += tl.load(bias + place[1]).to(tl.float32)
    _finish(io, place, y, x, skip)


@triton.jit
def _parts(pairs: tl.tensor) -> tl.tuple:
    return pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()


@triton.jit
def _advanced(
    state: tl.tensor, log_poles: tl.tensor, x: tl.tensor, COMPLEX: tl.constexpr
) -> tl.tensor:
    """In float64: a rounded pole errs the same way at every step, and a rounded state does not."""
    state, log_poles = state.to(tl.float64), log_poles.to(tl.float64)
    if COMPLEX:
        log_size, angle = _parts(log_poles)
        size = tl.exp(log_size)
        cos, sin = size * tl.cos(angle), size * tl.sin(angle)
        real, imag = _parts(state)
        state = tl.join(cos * real - sin * imag + x, cos * imag + sin * real).reshape(state.shape)
    else:
        state = tl.exp(log_poles) * state + x
    return state.to(tl.float32)


@triton.jit(do_not_specialize=["batch", "channels"])
def modal_step(
    io: Signals,
    state: tl.tensor,
    counts: tl.tensor,
    log_poles: tl.tensor,
    residues: tl.tensor,
    skip: tl.tensor,
    batch: int,
    channels: int,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """A complex number takes two columns."""
    place, columns = _place(batch, channels, SAMPLES), tl.arange(0, WIDTH)[None, :]
    x = gated(load(io.u, place).to(tl.float32), io.pre_gate, place)
    pointers, used = _rows(state, place, channels, COLUMNS) + columns, columns < COLUMNS
    modes = place[1] // GROUP * COLUMNS + columns
    old = tl.load(pointers, mask=place[3] & used, other=0.0)
    new = _advanced(old, tl.load(log_poles + modes, mask=used, other=0.0), x, COMPLEX)
    _overwrite(pointers, new, place[3] & used, counts, place)

    weights = tl.load(residues + modes, mask=used, other=0.0)
    if COMPLEX:
        weights = tl.where(columns % 2 == 0, weights, -weights)
    _finish(io, place, tl.sum(new * weights, 1, keep_dims=True), x, skip)
