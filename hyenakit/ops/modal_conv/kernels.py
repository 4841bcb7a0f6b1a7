"""The kernels of `modal_conv`: a Toeplitz block within each chunk, and a state between chunks.

A tile's 64 rows are chunks of 64 positions, from SAMPLES = 8 samples or all from one, so a batch
of one fills it as well as a large batch does. With p the poles,

    added = falling @ x.T                       what each chunk adds to the state
    states[c + 1] = p**64 * states[c] + added[c]        in float32; see `scan`
    y = x @ toeplitz + Re (residues * states).T @ rising.

A program keeps one channel's tables and walks along its samples, carrying the state from tile to
tile. The backward pass walks back: it rebuilds each tile's states from the few that the forward
pass kept, and scans their adjoints in reverse. Memory bounds both: a tensor crosses the bus once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.arithmetic import power_of_two_below, rounded
from hyenakit.ops.modal_conv.modes import (
    Tables,
    conjugate,
    load_decays,
    load_pairs,
    plus,
    scaled,
    select,
    stacked,
    store_pairs,
    summed,
    table_pointers,
    times,
    times_plus,
    unstacked,
    zeros,
)
from hyenakit.ops.modal_conv.scan import (
    ROWS,
    STRETCH,
    STRETCHES,
    chain,
    chunk_in_stretch,
    fold,
    unfold,
)
from hyenakit.ops.signals import Signals, gated, load_gated, store, store_input_grads
from hyenakit.ops.toeplitz import CHUNK, filter_scale, lag_sums, optional_scalar, toeplitz_block


class States(NamedTuple):
    """The state, or its gradient, at either end: each (batch, channels, reals) in float32."""

    first: Tensor | None
    last: Tensor | None  # After the last whole chunk.


@triton.jit
def _chunks(tile: int, SAMPLES: tl.constexpr) -> tl.tensor:
    """Which of its sample's chunks each row holds."""
    stretches = tile * (STRETCHES // SAMPLES) + tl.arange(0, ROWS) % STRETCHES // SAMPLES
    return stretches * STRETCH + chunk_in_stretch()


@triton.jit
def _place(group: int, tile: int, channel: int, shape: tl.tuple, SAMPLES: tl.constexpr) -> tl.tuple:
    batch, _, length, _ = shape
    samples = group * SAMPLES + tl.arange(0, ROWS)[:, None] % SAMPLES
    positions = _chunks(tile, SAMPLES)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return samples, channel, positions, (samples < batch) & (positions < length)


@triton.jit
def _state_rows(samples: tl.tensor, channel: int, shape: tl.tuple) -> tl.tuple:
    """The offset of each sample's state, and whether the sample exists."""
    batch, channels, _, reals = shape
    return (samples[None, :].to(tl.int64) * channels + channel) * reals, samples[None, :] < batch


@triton.jit
def _kept_pointers(kept: tl.tensor, index: int, STATE: tl.constexpr) -> tl.tensor:
    """Where the states that enter a tile's stretches are kept, in the order of their threads."""
    offsets = tl.arange(0, STATE * STRETCHES).reshape(STATE // 2, STRETCHES, 2)
    return kept + tl.cast(index, tl.int64) * (STATE * STRETCHES) + offsets


@triton.jit
def _load_tables(
    tables: Tables, skip: tl.tensor | None, channel: int, STATE: tl.constexpr
) -> tl.tuple:
    rising = tl.load(table_pointers(tables.rising, channel, STATE))
    falling = tl.load(table_pointers(tables.falling, channel, STATE))
    k, direct = tables.taps + channel * CHUNK, optional_scalar(skip, channel)
    scale = filter_scale(k, CHUNK, direct, CHUNK)
    toeplitz = toeplitz_block((k, CHUNK, direct, scale), 0, rising.dtype)
    return rising, falling, toeplitz, scale


@triton.jit
def _respond(
    direct: tl.tensor, states: tl.tuple, powers: tl.tensor, COMPLEX: tl.constexpr
) -> tl.tensor:
    """(direct + Re powers.T @ states).T. In float16 each chunk's state gets a scale of its own.

    Products are formed transposed, so that one copy of a tile in shared memory serves them all.
    """
    matrix = stacked(conjugate(states, COMPLEX))
    if powers.dtype == tl.bfloat16:
        return tl.dot(powers.T, rounded(matrix, tl.bfloat16), direct).T
    else:
        scales = power_of_two_below(tl.max(tl.abs(matrix), 0, keep_dims=True))
        return (direct + tl.dot(powers.T, rounded(matrix * (1 / scales), tl.float16)) * scales).T


@triton.jit(do_not_specialize=["batch", "channels", "reals", "tiles", "steps"])
def forward(
    io: Signals,
    ends: States,
    kept: tl.tensor | None,
    tables: Tables,
    residues: tl.tensor,
    skip: tl.tensor | None,
    batch: int,
    channels: int,
    length: int,
    reals: int,
    tiles: int,
    steps: int,
    SAMPLES: tl.constexpr,
    STATE: tl.constexpr,
    COMPLEX: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A step is one of the `tiles` along one group of SAMPLES samples."""
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    shape, all_steps = (batch, channels, length, reals), tl.cdiv(batch, SAMPLES) * tiles
    rising, falling, toeplitz, scale = _load_tables(tables, skip, channel, STATE)
    decays = load_decays(tables, channel, STATE)
    weights = load_pairs(residues + channel * reals, True, reals, STATE)
    carry = zeros(STATE, SAMPLES)
    for step in tl.range(
        part * steps, tl.minimum((part + 1) * steps, all_steps), num_stages=STAGES
    ):
        group, tile = step // tiles, step % tiles
        offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
        carry = select(tile == 0, zeros(STATE, SAMPLES), carry)
        if ends.first is not None:
            carry = plus(
                carry, load_pairs(ends.first + offsets, exists & (tile == 0), reals, STATE)
            )

        place = _place(group, tile, channel, shape, SAMPLES)
        x = load_gated(io.u, io.pre_gate, place)[0]
        added, partial = fold(unstacked(tl.dot(falling, x.T)), decays, 0, COMPLEX)
        entering, carry = chain(added, carry, decays, 0, COMPLEX)
        if kept is not None:
            pointers = _kept_pointers(kept, channel * all_steps + step, STATE)
            tl.store(pointers, tl.join(entering[0], entering[1]))
        states = unfold(entering, partial, decays, 0, COMPLEX)
        if tile == tiles - 1:
            last = _last_state(states, carry, tile, length, SAMPLES)
            store_pairs(ends.last + offsets, exists, reals, last)

        direct = tl.dot(toeplitz.T, x.T) * scale
        y = _respond(direct, times(weights, states, COMPLEX), rising, COMPLEX)
        store(io.y, place, gated(y, io.post_gate, place))


@triton.jit
def _ends_with_tile(tile: int, length: int, SAMPLES: tl.constexpr) -> tl.tensor:
    """Whether the input ends with this tile. If it never does, its last state enters a row."""
    return length == (tile + 1) * (ROWS // SAMPLES * CHUNK)


@triton.jit
def _last_state(
    states: tl.tuple, carry: tl.tuple, tile: int, length: int, SAMPLES: tl.constexpr
) -> tl.tuple:
    a, b = select(_chunks(tile, SAMPLES)[None, :] == length // CHUNK, states, (0.0, 0.0))
    a = tl.sum(a.reshape(a.shape[0], ROWS // SAMPLES, SAMPLES), 1)
    b = tl.sum(b.reshape(b.shape[0], ROWS // SAMPLES, SAMPLES), 1)
    return select(_ends_with_tile(tile, length, SAMPLES), carry, (a, b))


@triton.jit(do_not_specialize=["batch", "channels", "reals", "tiles", "steps"])
def backward(
    io: Signals,
    ends: States,
    kept: tl.tensor,
    tables: Tables,
    residues: tl.tensor,
    skip: tl.tensor | None,
    grad_weights: tl.tensor,
    batch: int,
    channels: int,
    length: int,
    reals: int,
    tiles: int,
    steps: int,
    SAMPLES: tl.constexpr,
    STATE: tl.constexpr,
    COMPLEX: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`grad_weights` is (parts, 3, channels, reals), for log_poles, residues and skip.

    An adjoint, and any sum named `by_*`, is the conjugate of a gradient. A power p**t has the
    slope t * p**t in log p, and a lag t has three parts: to the end of the input's chunk, over
    whole chunks, and into the output's.
    """
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    shape, all_steps = (batch, channels, length, reals), tl.cdiv(batch, SAMPLES) * tiles
    rising, falling, toeplitz, scale = _load_tables(tables, skip, channel, STATE)
    up = 1 + tl.arange(0, CHUNK)
    down = -up + CHUNK
    rising_slope = rising * up[None, :].to(rising.dtype)
    falling_slope = falling * down[None, :].to(rising.dtype)
    decays = load_decays(tables, channel, STATE)
    weights = load_pairs(residues + channel * reals, True, reals, STATE)
    carry = zeros(STATE, SAMPLES)
    by_residues, by_lag, by_poles = zeros(STATE, 1), zeros(STATE, 1), zeros(STATE, 1)
    by_toeplitz = tl.zeros((CHUNK, CHUNK), tl.float32)
    for step in tl.range(
        part * steps, tl.minimum((part + 1) * steps, all_steps), num_stages=STAGES
    ):
        group, tile = step // tiles, tiles - 1 - step % tiles
        place = _place(group, tile, channel, shape, SAMPLES)
        x, factors = load_gated(io.u, io.pre_gate, place)
        grad, grad_factors = load_gated(io.grad_y, io.post_gate, place)
        by_toeplitz = tl.dot(x.T, grad, by_toeplitz)

        entering = tl.load(_kept_pointers(kept, channel * all_steps + group * tiles + tile, STATE))
        partial = fold(unstacked(tl.dot(falling, x.T)), decays, 0, COMPLEX)[1]
        states = unfold(entering.split(), partial, decays, 0, COMPLEX)
        if io.grad_post_gate is not None:
            direct = tl.dot(toeplitz.T, x.T) * scale
            y = _respond(direct, times(weights, states, COMPLEX), rising, COMPLEX)
            store(io.grad_post_gate, place, rounded(y, x.dtype) * grad_factors[0])

        by_lag = _plus_inner(by_lag, states, tl.dot(rising_slope, grad.T), COMPLEX)
        heard = tl.dot(rising, grad.T)
        by_residues = _plus_inner(by_residues, states, heard, COMPLEX)
        added = times(weights, unstacked(heard), COMPLEX)
        carry = select(tile == tiles - 1, zeros(STATE, SAMPLES), carry)
        if ends.last is not None:
            added, carry = _with_last(ends.last, added, carry, group, tile, channel, shape, COMPLEX)
        added, partial = fold(added, decays, 1, COMPLEX)
        leaving, carry = chain(added, carry, decays, 1, COMPLEX)
        adjoints = unfold(leaving, partial, decays, 1, COMPLEX)
        if ends.first is not None:
            offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
            store_pairs(
                ends.first + offsets, exists & (tile == 0), reals, conjugate(carry, COMPLEX)
            )
        across = stacked(times(scaled(decays[0], CHUNK), states, COMPLEX))
        by_poles = _plus_inner(by_poles, adjoints, tl.dot(falling_slope, x.T, across), COMPLEX)

        grad_x = _respond(tl.dot(toeplitz, grad.T) * scale, adjoints, falling, COMPLEX)
        if STAGES is None:  # Nothing stages them, and a second load is cheaper than registers.
            factors = load_gated(io.u, io.pre_gate, place)[1]
        store_input_grads(io, place, rounded(grad_x, x.dtype), factors)

    # Lags within a chunk, from the Toeplitz block's diagonals.
    by_taps = lag_sums(by_toeplitz, down)
    powers = unstacked(tl.load(table_pointers(tables.falling, channel, STATE)).to(tl.float32))
    by_residues = plus(by_residues, summed(scaled(powers, by_taps[None, :])))
    by_lag = plus(by_lag, summed(scaled(powers, (by_taps * down)[None, :])))
    by_poles = times_plus(weights, by_lag, by_poles, COMPLEX)
    by_skip = tl.zeros((STATE // 2, 1), tl.float32) + tl.sum(tl.where(down == 0, by_taps, 0.0))
    grad_weights += (part * 3 * channels + channel) * reals
    store_pairs(grad_weights, True, reals, conjugate(by_poles, COMPLEX))
    store_pairs(grad_weights + channels * reals, True, reals, conjugate(by_residues, COMPLEX))
    store_pairs(grad_weights + 2 * channels * reals, True, reals, (by_skip, by_skip))


@triton.jit
def _plus_inner(total: tl.tuple, a: tl.tuple, b: tl.tensor, COMPLEX: tl.constexpr) -> tl.tuple:
    return plus(total, summed(times(a, unstacked(b), COMPLEX)))


@triton.jit
def _with_last(
    grad_last: tl.tensor,
    added: tl.tuple,
    carry: tl.tuple,
    group: int,
    tile: int,
    channel: int,
    shape: tl.tuple,
    COMPLEX: tl.constexpr,
) -> tl.tuple:
    """Add the last state's gradient where `_last_state` took it from."""
    STATE: tl.constexpr = 2 * carry[0].shape[0]
    SAMPLES: tl.constexpr = carry[0].shape[1]
    _, _, length, reals = shape
    offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, ROWS) % SAMPLES, channel, shape)
    here = exists & (_chunks(tile, SAMPLES)[None, :] == length // CHUNK)
    added = plus(added, conjugate(load_pairs(grad_last + offsets, here, reals, STATE), COMPLEX))
    offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
    here = exists & _ends_with_tile(tile, length, SAMPLES)
    return added, plus(
        carry, conjugate(load_pairs(grad_last + offsets, here, reals, STATE), COMPLEX)
    )
