"""Where the transform's tiles come from and go to: the work that is fused around it.

Every kernel reads and writes through ports, so one kernel serves inputs, gradients, filters and
the residues of a long row. A port is a tuple of operands, and the device function for them:

    z, scale = port.move(port, tile)     # reads a float16 tile that peaks below 2
    port.move(port, tile, z, scale)      # writes scale * z, for a float32 z

`tile` is (sample, channel, residue, starts, columns), and covers positions starts + columns.
Among packed documents a sample is one of `Documents`, and positions count from its window's first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import rounded
from hyenakit.ops.device.documents import document_entry, document_place
from hyenakit.ops.device.signals import (
    Signal,
    Signals,
    gated,
    load,
    owned,
    row_pointers,
    store,
    store_input_grads,
)
from hyenakit.ops.fft_conv.transform import normalised
from hyenakit.ops.runtime.packing.windows import Documents


class Rows(NamedTuple):
    """The op's tensors of full length."""

    io: Signals
    length: int
    conv: Signal | None  # The convolution before its activation, kept for the backward pass.
    dropout_mask: Signal | None
    documents: Documents | None
    activation: Any  # One of `activations.ACTIVATIONS`.
    move: Any = None


class Taps(NamedTuple):
    """A filter or its gradient. The future is the imaginary part: z**-j = -i z**(size - j)."""

    past: Signal
    past_taps: int
    future: Signal | None
    future_taps: int
    skip: Tensor | None
    size: int
    move: Any = None


class Residues(NamedTuple):
    """Long rows between passes: float16 planes, and a scale for each 2**span_bits positions."""

    data: Tensor  # (samples, channels, per_row, 2, size)
    scales: Tensor  # (samples, channels, per_row, size >> span_bits)
    channels: int
    per_row: int
    size: int
    span_bits: int
    move: Any = None


class Closed(NamedTuple):
    """Stands for an absent port: Triton cannot compare None with a tuple that holds None."""

    move: Any = None


Port = Rows | Taps | Residues | Closed


@triton.jit
def _place(tile: tl.tuple, length: int) -> tl.tuple:
    sample, channel, _, starts, columns = tile
    positions = starts + columns
    return sample, channel, positions, positions < length


@triton.jit
def _row_place(rows: Rows, tile: tl.tuple) -> tl.tuple:
    if rows.documents is None:
        return _place(tile, rows.length)
    else:
        index, channel, _, starts, columns = tile
        sample, start, end = document_entry(rows.documents, index)
        return document_place(sample, channel, (start, start, end), starts + columns, rows.length)


@triton.jit
def read_input(rows: Rows, tile: tl.tuple) -> tl.tuple:
    place = _row_place(rows, tile)
    x = gated(load(rows.io.u, place).to(tl.float32), rows.io.pre_gate, place)
    return normalised((owned(x, place),))


@triton.jit
def write_output(rows: Rows, tile: tl.tuple, z: tl.tuple, scale: tl.tensor) -> None:
    place = _row_place(rows, tile)
    conv = rounded(z[0] * scale, rows.io.y.data.dtype.element_ty)
    if rows.conv is not None:
        store(rows.conv, place, conv)
    y = _dropped(rows.activation(conv)[0], rows.dropout_mask, place)
    store(rows.io.y, place, gated(y, rows.io.post_gate, place))


@triton.jit
def read_output_grad(rows: Rows, tile: tl.tuple) -> tl.tuple:
    """The gradient of the convolution. That of `post_gate` is written on the way."""
    place = _row_place(rows, tile)
    grad = _dropped(load(rows.io.grad_y, place).to(tl.float32), rows.dropout_mask, place)
    if rows.conv is not None:
        value, slope = rows.activation(load(rows.conv, place))
        if rows.io.grad_post_gate is not None:
            store(rows.io.grad_post_gate, place, grad * value)
        grad *= slope
    return normalised((owned(gated(grad, rows.io.post_gate, place), place),))


@triton.jit
def write_input_grads(rows: Rows, tile: tl.tuple, z: tl.tuple, scale: tl.tensor) -> None:
    grad_x = rounded(z[0] * scale, rows.io.u.data.dtype.element_ty)
    place = _row_place(rows, tile)
    pre_gate = gated(tl.full((), 1, grad_x.dtype), rows.io.pre_gate, place)
    store_input_grads(rows.io, place, grad_x, (load(rows.io.u, place), pre_gate))


@triton.jit
def _dropped(x: tl.tensor, mask: Signal | None, place: tl.tuple) -> tl.tensor:
    if mask is not None:
        x = x.to(tl.float32) * tl.load(row_pointers(mask, place[0], place[1]))
    return x


@triton.jit
def _future_place(taps: Taps, tile: tl.tuple) -> tl.tuple:
    sample, channel, _, starts, columns = tile
    return _place((sample, channel, 0, taps.size - 1 - starts, -columns), taps.future_taps)


@triton.jit
def read_filter(taps: Taps, tile: tl.tuple) -> tl.tuple:
    place = _place(tile, taps.past_taps)
    past = load(taps.past, place).to(tl.float32)
    if taps.skip is not None:
        past += tl.where(place[2] == 0, tl.load(taps.skip + tile[1]).to(tl.float32), 0.0)
    if taps.future is None:
        return normalised((past,))
    else:
        return normalised((past, -load(taps.future, _future_place(taps, tile)).to(tl.float32)))


@triton.jit
def write_filter_grad(taps: Taps, tile: tl.tuple, z: tl.tuple, scale: tl.tensor) -> None:
    store(taps.past, _place(tile, taps.past_taps), z[0] * scale)
    if taps.future is not None:
        store(taps.future, _future_place(taps, tile), z[1] * -scale)


@triton.jit
def _residue_pointers(residues: Residues, tile: tl.tuple) -> tl.tuple:
    sample, channel, residue, starts, columns = tile
    row = tl.cast(sample * residues.channels + channel, tl.int64) * residues.per_row + residue
    real = residues.data + row * 2 * residues.size + (starts + columns)
    scales = residues.scales + ((row * residues.size + starts) >> residues.span_bits)
    return real, real + residues.size, scales


@triton.jit
def read_residue(residues: Residues, tile: tl.tuple) -> tl.tuple:
    real, imaginary, scales = _residue_pointers(residues, tile)
    scales = tl.load(scales)
    scale = tl.maximum(tl.max(scales), 2.0**-120)  # Those of an all-zero row underflow.
    shares = (scales * (1 / scale)).to(tl.float16)
    return (tl.load(real) * shares, tl.load(imaginary) * shares), scale


@triton.jit
def write_residue(residues: Residues, tile: tl.tuple, z: tl.tuple, scale: tl.tensor) -> None:
    real, imaginary, scales = _residue_pointers(residues, tile)
    z, peak = normalised(z)
    tl.store(real, z[0])
    tl.store(imaginary, z[1])
    tl.store(scales, scale * peak)
