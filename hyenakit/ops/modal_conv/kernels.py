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

from hyenakit.ops.device.arithmetic import power_of_two_below, rounded
from hyenakit.ops.device.signals import Signals, gated, load_gated, store, store_input_grads
from hyenakit.ops.device.toeplitz import (
    CHUNK,
    filter_scale,
    lag_sums,
    optional_scalar,
    toeplitz_block,
)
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
from hyenakit.ops.modal_conv.scan import ROWS, chain, fold, unfold
from hyenakit.ops.modal_conv.walk import (
    Shape,
    keep,
    place_of,
    recall,
    row_chunks,
    shape_of,
    within_documents,
)
from hyenakit.ops.runtime.packing.windows import Chunks


class States(NamedTuple):
    """The state, or its gradient, at either end: each (batch, channels, reals) in float32."""

    first: Tensor | None
    last: Tensor | None  # After the last whole chunk; or, packed, before the last chunk.
    stop: int | None  # Where the input ends, within its last chunk, if padding follows.


@triton.jit
def _state_rows(samples: tl.tensor, channel: int, shape: Shape) -> tl.tuple:
    """The offset of each sample's state, and whether the sample exists."""
    rows = samples[None, :].to(tl.int64) * shape.channels + channel
    return rows * shape.reals, samples[None, :] < shape.batch


@triton.jit
def _only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Without `True &`, Triton 3.9's interpreter broadcasts a scalar comparison as integers."""
    return mask & (True & condition)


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


@triton.jit(do_not_specialize=["batch", "channels", "reals", "slots", "groups"])
def modal_forward(
    io: Signals,
    ends: States,
    kept: tl.tensor | None,
    chunks: "Chunks | None",
    tables: Tables,
    residues: tl.tensor,
    skip: tl.tensor | None,
    batch: int,
    channels: int,
    length: int,
    reals: int,
    slots: int,
    groups: int,
    SAMPLES: tl.constexpr,
    STATE: tl.constexpr,
    COMPLEX: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes `groups` groups of SAMPLES samples, and a step is one tile along one."""
    channel, part = tl.program_id(0) % channels, tl.program_id(0) // channels
    shape = shape_of(chunks, (batch, channels, length, reals, slots), ends.stop, SAMPLES)
    tiles, last_group = shape.tiles, tl.minimum((part + 1) * groups, tl.cdiv(batch, SAMPLES))
    rising, falling, toeplitz, scale = _load_tables(tables, skip, channel, STATE)
    decays = load_decays(tables, channel, STATE)
    weights = load_pairs(residues + channel * reals, True, reals, STATE)
    carry = zeros(STATE, SAMPLES)
    for step in tl.range(part * groups * tiles, last_group * tiles, num_stages=STAGES):
        group, tile = step // tiles, step % tiles
        offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
        carry = select(tile == 0, zeros(STATE, SAMPLES), carry)
        if ends.first is not None:
            carry = plus(
                carry, load_pairs(ends.first + offsets, _only_if(tile == 0, exists), reals, STATE)
            )

        at = group, tile, channel
        place = place_of(chunks, at, shape, SAMPLES)
        x = load_gated(io.u, io.pre_gate, place)[0]
        added = within_documents(unstacked(tl.dot(falling, x.T)), chunks, at, shape, SAMPLES, 0)
        added, partial = fold(added, decays, 0, COMPLEX)
        entering, carry = chain(added, carry, decays, 0, COMPLEX)
        if kept is not None:
            keep(kept, entering, chunks, at, shape, SAMPLES)
        states = unfold(entering, partial, decays, 0, COMPLEX)
        if tile == tiles - 1:
            last = _last_state(states, carry, tile, shape.end, SAMPLES)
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
    a, b = select(row_chunks(tile, SAMPLES)[None, :] == length // CHUNK, states, (0.0, 0.0))
    a = tl.sum(a.reshape(a.shape[0], ROWS // SAMPLES, SAMPLES), 1)
    b = tl.sum(b.reshape(b.shape[0], ROWS // SAMPLES, SAMPLES), 1)
    return select(_ends_with_tile(tile, length, SAMPLES), carry, (a, b))


@triton.jit(do_not_specialize=["batch", "channels", "reals", "slots", "groups"])
def modal_backward(
    io: Signals,
    ends: States,
    kept: tl.tensor,
    chunks: "Chunks | None",
    tables: Tables,
    residues: tl.tensor,
    skip: tl.tensor | None,
    grad_weights: tl.tensor,
    batch: int,
    channels: int,
    length: int,
    reals: int,
    slots: int,
    groups: int,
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
    shape = shape_of(chunks, (batch, channels, length, reals, slots), ends.stop, SAMPLES)
    tiles, last_group = shape.tiles, tl.minimum((part + 1) * groups, tl.cdiv(batch, SAMPLES))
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
    for step in tl.range(part * groups * tiles, last_group * tiles, num_stages=STAGES):
        group, tile = step // tiles, tiles - 1 - step % tiles
        at = group, tile, channel
        place = place_of(chunks, at, shape, SAMPLES)
        x, factors = load_gated(io.u, io.pre_gate, place)
        grad, grad_factors = load_gated(io.grad_y, io.post_gate, place)
        by_toeplitz = tl.dot(x.T, grad, by_toeplitz)

        entering = recall(kept, chunks, at, shape, SAMPLES, STATE)
        added = within_documents(unstacked(tl.dot(falling, x.T)), chunks, at, shape, SAMPLES, 0)
        states = unfold(entering, fold(added, decays, 0, COMPLEX)[1], decays, 0, COMPLEX)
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
            added, carry = _with_last(ends.last, added, carry, at, shape, COMPLEX)
        added = within_documents(added, chunks, at, shape, SAMPLES, 1)
        added, partial = fold(added, decays, 1, COMPLEX)
        leaving, carry = chain(added, carry, decays, 1, COMPLEX)
        adjoints = unfold(leaving, partial, decays, 1, COMPLEX)
        if ends.first is not None:
            offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
            store_pairs(
                ends.first + offsets, _only_if(tile == 0, exists), reals, conjugate(carry, COMPLEX)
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
    at: tl.tuple,
    shape: Shape,
    COMPLEX: tl.constexpr,
) -> tl.tuple:
    """Add the last state's gradient where `_last_state` took it from."""
    STATE: tl.constexpr = 2 * carry[0].shape[0]
    SAMPLES: tl.constexpr = carry[0].shape[1]
    group, tile, channel = at
    length, reals = shape.end, shape.reals
    offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, ROWS) % SAMPLES, channel, shape)
    here = exists & (row_chunks(tile, SAMPLES)[None, :] == length // CHUNK)
    added = plus(added, conjugate(load_pairs(grad_last + offsets, here, reals, STATE), COMPLEX))
    offsets, exists = _state_rows(group * SAMPLES + tl.arange(0, SAMPLES), channel, shape)
    here = _only_if(_ends_with_tile(tile, length, SAMPLES), exists)
    return added, plus(
        carry, conjugate(load_pairs(grad_last + offsets, here, reals, STATE), COMPLEX)
    )
