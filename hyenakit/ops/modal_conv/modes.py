"""Device functions on a filter's modes: their arithmetic and their powers.

Real numbers of the state come in pairs: one complex mode, or two real ones. A value per mode is
a tuple of two (STATE / 2, columns) tiles. For a matrix product the two are stacked eight rows
apart, because a thread holds rows r and r + 8 of a tensor core's result.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import TURN, cos_sin
from hyenakit.ops.device.signals import Signals, gated, load
from hyenakit.ops.device.toeplitz import CHUNK
from hyenakit.ops.modal_conv.reference import UNDERFLOW

LEVELS = tl.constexpr(4)
_UNDERFLOW = tl.constexpr(UNDERFLOW)


class Tables(NamedTuple):
    """Each channel's powers of its poles."""

    rising: Tensor  # (channels, STATE, CHUNK), stacked: poles**(j + 1), in the input's dtype
    falling: Tensor  # The same of poles**(CHUNK - 1 - j).
    decays: Tensor  # (channels, LEVELS, STATE), in pairs: poles**(CHUNK * 2**level), float32
    taps: Tensor  # (channels, CHUNK): the start of the filter, float32


@triton.jit
def times(a: tl.tuple, b: tl.tuple, COMPLEX: tl.constexpr) -> tl.tuple:
    if COMPLEX:
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
    else:
        return a[0] * b[0], a[1] * b[1]


@triton.jit
def times_plus(a: tl.tuple, b: tl.tuple, c: tl.tuple, COMPLEX: tl.constexpr) -> tl.tuple:
    if COMPLEX:
        return c[0] + a[0] * b[0] - a[1] * b[1], c[1] + a[0] * b[1] + a[1] * b[0]
    else:
        return c[0] + a[0] * b[0], c[1] + a[1] * b[1]


@triton.jit
def conjugate(a: tl.tuple, COMPLEX: tl.constexpr) -> tl.tuple:
    if COMPLEX:
        return a[0], a[1] * -1.0
    else:
        return a


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1]


@triton.jit
def scaled(a: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return a[0] * factor, a[1] * factor


@triton.jit
def summed(a: tl.tuple) -> tl.tuple:
    return tl.sum(a[0], 1, keep_dims=True), tl.sum(a[1], 1, keep_dims=True)


@triton.jit
def select(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@triton.jit
def zeros(STATE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    return tl.zeros((STATE // 2, COLUMNS), tl.float32), tl.zeros((STATE // 2, COLUMNS), tl.float32)


@triton.jit
def stacked(a: tl.tuple) -> tl.tensor:
    PAIRS: tl.constexpr = a[0].shape[0]
    COLUMNS: tl.constexpr = a[0].shape[1]
    both = tl.join(a[0], a[1]).reshape(PAIRS // 8, 8, COLUMNS, 2)
    return both.permute(0, 3, 1, 2).reshape(2 * PAIRS, COLUMNS)


@triton.jit
def unstacked(matrix: tl.tensor) -> tl.tuple:
    PAIRS: tl.constexpr = matrix.shape[0] // 2
    COLUMNS: tl.constexpr = matrix.shape[1]
    both = matrix.reshape(PAIRS // 8, 2, 8, COLUMNS).permute(0, 2, 3, 1)
    return both.reshape(PAIRS, COLUMNS, 2).split()


@triton.jit
def load_pairs(rows: tl.tensor, inside: tl.tensor, reals: int, STATE: tl.constexpr) -> tl.tuple:
    """Read `reals` numbers at each of `rows`: one pointer, or a (1, columns) tile of them."""
    first = 2 * tl.arange(0, STATE // 2)[:, None]
    return (
        tl.load(rows + first, mask=inside & (first < reals), other=0.0),
        tl.load(rows + first + 1, mask=inside & (first + 1 < reals), other=0.0),
    )


@triton.jit
def store_pairs(rows: tl.tensor, inside: tl.tensor, reals: int, a: tl.tuple) -> None:
    first = 2 * tl.arange(0, a[0].shape[0])[:, None]
    tl.store(rows + first, a[0], mask=inside & (first < reals))
    tl.store(rows + first + 1, a[1], mask=inside & (first + 1 < reals))


@triton.jit
def table_pointers(table: tl.tensor, channel: int, STATE: tl.constexpr) -> tl.tensor:
    rows = tl.cast(channel, tl.int64) * STATE + tl.arange(0, STATE)[:, None]
    return table + rows * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def load_decays(tables: Tables, channel: int, STATE: tl.constexpr) -> tl.tuple:
    decays = ()
    for level in tl.static_range(LEVELS):
        decays += (
            load_pairs(tables.decays + (channel * LEVELS + level) * STATE, True, STATE, STATE),
        )
    return decays


@triton.jit
def _powers(log_poles: tl.tuple, exponents: tl.tensor, COMPLEX: tl.constexpr) -> tl.tuple:
    """Phases are reduced in float64, so that a late power is as exact as an early one."""
    size = tl.exp(tl.maximum(log_poles[0].to(tl.float32), _UNDERFLOW) * exponents)
    if COMPLEX:
        turns = log_poles[1].to(tl.float64) * tl.full((), 1 / TURN, tl.float64) * exponents
        return scaled(cos_sin(turns), size)
    else:
        return size, tl.exp(tl.maximum(log_poles[1].to(tl.float32), _UNDERFLOW) * exponents)


@triton.jit(do_not_specialize=["reals"])
def tabulate(
    tables: Tables,
    log_poles: tl.tensor,
    residues: tl.tensor,
    reals: int,
    STATE: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    poles = load_pairs(log_poles + channel * reals, True, reals, STATE)
    weights = load_pairs(residues + channel * reals, True, reals, STATE)
    up = 1 + tl.arange(0, CHUNK)
    down = -up + CHUNK
    rising, falling = _powers(poles, up[None, :], COMPLEX), _powers(poles, down[None, :], COMPLEX)
    dtype: tl.constexpr = tables.rising.dtype.element_ty
    tl.store(table_pointers(tables.rising, channel, STATE), stacked(rising).to(dtype))
    tl.store(table_pointers(tables.falling, channel, STATE), stacked(falling).to(dtype))
    responses = times(weights, falling, COMPLEX)
    taps = responses[0] if COMPLEX else responses[0] + responses[1]
    tl.store(tables.taps + channel * CHUNK + down, tl.sum(taps, 0))
    levels = tl.arange(0, LEVELS)[None, :]
    decays = _powers(poles, tl.full((1, LEVELS), CHUNK, tl.int32) << levels, COMPLEX)
    store_pairs(tables.decays + (channel * LEVELS + levels) * STATE, True, STATE, decays)


@triton.jit(do_not_specialize=["end_stride", "rest_stride", "batch", "channels", "reals"])
def absorb_rest(
    io: Signals,
    state: tl.tensor,
    moved: tl.tensor,
    log_poles: tl.tensor,
    ends: tl.tensor,
    rests: tl.tensor,
    end_stride: int,
    rest_stride: int,
    batch: int,
    channels: int,
    reals: int,
    SAMPLES: tl.constexpr,
    STATE: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """moved = p**rest * state + sum of p**lag * x[end - 1 - lag], over the lags below rest."""
    channel, first = tl.program_id(0) % channels, tl.program_id(0) // channels * SAMPLES
    poles = load_pairs(log_poles + channel * reals, True, reals, STATE)
    samples, lags = (first + tl.arange(0, SAMPLES)).to(tl.int64)[None, :], tl.arange(0, CHUNK)
    exists = samples < batch
    end = tl.load(ends + samples * end_stride, mask=exists, other=0)
    rest = tl.load(rests + samples * rest_stride, mask=exists, other=0)
    place = samples, channel, end - 1 - lags[:, None], lags[:, None] < rest
    x = gated(load(io.u, place).to(tl.float32), io.pre_gate, place)
    powers = stacked(_powers(poles, lags[None, :], COMPLEX))
    added = unstacked(tl.dot(powers, x, input_precision="tf32x3"))
    rows = (samples * channels + channel) * reals
    old, decay = load_pairs(state + rows, exists, reals, STATE), _powers(poles, rest, COMPLEX)
    store_pairs(moved + rows, exists, reals, times_plus(decay, old, added, COMPLEX))
