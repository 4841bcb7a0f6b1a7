"""How kernels read and write the (batch, channels, length) tensors of a convolution.

A `place` is a tuple (samples, channel, positions, inside) whose parts broadcast to a tile.
`inside` masks it: loads give zero and stores do nothing where it is false.

A mask that can change at any position would cost wide loads. So the place of a packed document
is `inside` on every aligned RUN of positions that the document touches, and has two more parts:
`own`, with a bit for each of the run's positions that is the document's, and the `origin` that
positions count from.
"""

from typing import NamedTuple, overload

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import has_bit, pinned

RUN = tl.constexpr(8)  # Positions in one wide load.
_WHOLE_RUN = tl.constexpr(2**RUN.value - 1)


class Signal(NamedTuple):
    """A tensor whose positions are adjacent in memory.

    Strides are in bytes, so never 1. Triton 3.6 turns a 1 into a constant, and loses the constants
    of a tuple within a tuple.
    """

    data: Tensor
    sample_bytes: int
    channel_bytes: int


@overload
def signal(x: Tensor) -> Signal: ...
@overload
def signal(x: Tensor | None) -> Signal | None: ...
def signal(x: Tensor | None) -> Signal | None:
    return None if x is None else Signal(x, x.stride(0) * x.itemsize, x.stride(1) * x.itemsize)


class Signals(NamedTuple):
    """The tensors of one launch. Code for those that are None is compiled out."""

    u: Signal | None = None
    pre_gate: Signal | None = None
    post_gate: Signal | None = None
    y: Signal | None = None
    grad_y: Signal | None = None
    grad_u: Signal | None = None
    grad_pre_gate: Signal | None = None
    grad_post_gate: Signal | None = None


def signals(**tensors: Tensor | None) -> Signals:
    return Signals(**{name: signal(x) for name, x in tensors.items()})


@triton.jit
def row_pointers(x: Signal, samples: tl.tensor, channel: int) -> tl.tensor:
    ITEM: tl.constexpr = x.data.dtype.element_ty.primitive_bitwidth // 8
    row = tl.cast(samples, tl.int64) * (x.sample_bytes // ITEM)
    return x.data + (row + tl.cast(channel, tl.int64) * (x.channel_bytes // ITEM))


@triton.jit
def _address(x: Signal, place: tl.tuple) -> tl.tensor:
    rows = row_pointers(x, place[0], place[1])
    if len(place) > 4:
        rows += place[5]
    return rows + place[2]


@triton.jit
def load(x: Signal, place: tl.tuple) -> tl.tensor:
    return tl.load(_address(x, place), mask=place[3], other=0.0)


@triton.jit
def store(x: Signal, place: tl.tuple, values: tl.tensor) -> None:
    address, values = _address(x, place), values.to(x.data.dtype.element_ty)
    if len(place) == 4:
        tl.store(address, values, mask=place[3])
    else:
        whole = place[4] == _WHOLE_RUN
        tl.store(address, values, mask=whole)
        tl.store(address, values, mask=has_bit(tl.where(whole, 0, place[4]), place[2] % RUN))


@triton.jit
def owned(values: tl.tensor, place: tl.tuple) -> tl.tensor:
    """`values`, without what a load brought in from other documents."""
    if len(place) > 4:
        values = pinned(tl.where(has_bit(place[4], place[2] % RUN), values, tl.zeros_like(values)))
    return values


@triton.jit
def gated(values: tl.tensor, gate: Signal | None, place: tl.tuple) -> tl.tensor:
    if gate is not None:
        values *= load(gate, place)
    return values


@triton.jit
def load_gated(x: Signal, gate: Signal | None, place: tl.tuple) -> tl.tuple:
    """gate * x, ready for a matrix product, and its factors (x, gate)."""
    values = load(x, place)
    if gate is None:
        return owned(values, place), (values, tl.full((), 1, values.dtype))
    else:
        gate_values = load(gate, place)
        return owned(pinned(values * gate_values), place), (values, gate_values)


@triton.jit
def store_input_grads(io: Signals, place: tl.tuple, grad_x: tl.tensor, factors: tl.tuple) -> None:
    """Share the gradient of x = pre_gate * u between its factors (u, pre_gate)."""
    if io.grad_u is not None:
        store(io.grad_u, place, grad_x * factors[1])
    if io.grad_pre_gate is not None:
        store(io.grad_pre_gate, place, grad_x * factors[0])
