"""The kernels of `hyena_filter`: the sine network, its readout and the window, in one pass.

A program takes BLOCK lags through the network as a (BLOCK, WIDTH) tile, then loops over the
readout's rows, so the taps are written once and the window never is. The backward pass reads
their gradient twice: summed over rows for the network, and over lags for the readout. Each
product is three TF32 products, which is as accurate as float32, and those bound the speed.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import TURN, cos_sin

BLOCK = tl.constexpr(64)


class Network(NamedTuple):
    """Contiguous float32 tensors, and their sizes."""

    features: Tensor  # (length, inputs)
    weights: tuple[Tensor, ...]  # (width, inputs), then (width, width)
    biases: tuple[Tensor, ...]
    frequency: Tensor
    readout: Tensor  # (rows, width)
    decay: Tensor
    gain: Tensor
    shift: float
    inputs: int
    width: int
    rows: int


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def _block(rows: tl.tensor, columns: tl.tensor, height: int, width: int) -> tl.tuple:
    """The offsets and mask of these rows and columns of a contiguous matrix."""
    offsets = rows[:, None].to(tl.int64) * width + columns[None, :]
    return offsets, (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def _load(matrix: tl.tensor, block: tl.tuple) -> tl.tensor:
    return tl.load(matrix + block[0], mask=block[1], other=0.0)


@triton.jit
def _store(matrix: tl.tensor, block: tl.tuple, values: tl.tensor) -> None:
    tl.store(matrix + block[0], values, mask=block[1])


@triton.jit
def _unit_values(vector: tl.tensor, net: Network, WIDTH: tl.constexpr) -> tl.tensor:
    units = tl.arange(0, WIDTH)[None, :]
    return tl.load(vector + units, mask=units < net.width, other=0.0)


@triton.jit
def _weight_block(
    net: Network, LAYER: tl.constexpr, FAN_IN: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    fan_in = net.inputs if LAYER == 0 else net.width
    return _block(tl.arange(0, WIDTH), tl.arange(0, FAN_IN), net.width, fan_in)


@triton.jit
def _features(net: Network, lags: tl.tensor, length: int, INPUTS: tl.constexpr) -> tl.tensor:
    return _load(net.features, _block(lags, tl.arange(0, INPUTS), length, net.inputs))


@triton.jit
def _plane(net: Network, index: int, lags: tl.tensor, length: int, WIDTH: tl.constexpr) -> tl.tuple:
    """The block of these lags in one (width, length) plane of `kept`."""
    offsets, inside = _block(tl.arange(0, WIDTH), lags, net.width, length)
    return offsets + tl.cast(length, tl.int64) * net.width * index, inside


@triton.jit
def _window(net: Network, rows: tl.tensor, lags: tl.tensor) -> tl.tensor:
    decay = tl.load(net.decay + rows, mask=rows < net.rows, other=0.0)
    gain = tl.load(net.gain + rows, mask=rows < net.rows, other=0.0)
    return gain[:, None] * (tl.exp(-decay[:, None] * lags[None, :]) + net.shift)


@triton.jit
def _readout_block(net: Network, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return _block(rows, tl.arange(0, WIDTH), net.rows, net.width)


@triton.jit
def filter_forward(
    net: Network,
    k: tl.tensor,
    kept: tl.tensor,
    length: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write the taps `k`; and to `kept`, each sine's argument and the last layer's output."""
    lags = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    hidden, frequency = (
        _features(net, lags, length, INPUTS),
        _unit_values(net.frequency, net, WIDTH),
    )
    for layer in tl.static_range(len(net.weights)):
        weight = _load(net.weights[layer], _weight_block(net, layer, hidden.shape[1], WIDTH))
        sums = _dot(hidden, weight.T) + _unit_values(net.biases[layer], net, WIDTH)
        _store(kept, _plane(net, layer, lags, length, WIDTH), sums.T)
        hidden = cos_sin(frequency / TURN * sums)[1]
    _store(kept, _plane(net, len(net.weights), lags, length, WIDTH), hidden.T)
    for first in range(0, net.rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        taps = _dot(_load(net.readout, _readout_block(net, rows, WIDTH)), hidden.T)
        _store(k, _block(rows, lags, net.rows, length), taps * _window(net, rows, lags))


@triton.jit
def _windowed_grad(
    net: Network, grad_k: tl.tensor, rows: tl.tensor, lags: tl.tensor, length: int
) -> tl.tensor:
    return _load(grad_k, _block(rows, lags, net.rows, length)) * _window(net, rows, lags)


@triton.jit(do_not_specialize=["span"])
def readout_grad(
    net: Network,
    grad_k: tl.tensor,
    kept: tl.tensor,
    grads: tl.tensor,
    length: int,
    span: int,
    WIDTH: tl.constexpr,
) -> None:
    """`grads` is (parts, rows, width), and each part sums over `span` lags."""
    blocks = tl.cdiv(net.rows, BLOCK)
    part, rows = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for step in range(part * span // BLOCK, tl.cdiv(tl.minimum((part + 1) * span, length), BLOCK)):
        lags = step * BLOCK + tl.arange(0, BLOCK)
        hidden = _load(kept, _block(tl.arange(0, WIDTH), lags, net.width, length))
        total = _dot(_windowed_grad(net, grad_k, rows, lags, length), hidden.T, total)
    _store(grads + part * net.rows * net.width, _readout_block(net, rows, WIDTH), total)


@triton.jit
def network_grad(
    net: Network,
    grad_k: tl.tensor,
    kept: tl.tensor,
    grads: tl.tensor,
    length: int,
    size: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program fills `size` of `grads`: weight and bias from the last layer back, frequency."""
    lags, units = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    grad = tl.zeros((BLOCK, WIDTH), tl.float32)
    for first in range(0, net.rows, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        readout = _load(net.readout, _readout_block(net, rows, WIDTH))
        grad = _dot(_windowed_grad(net, grad_k, rows, lags, length).T, readout, grad)

    frequency = _unit_values(net.frequency, net, WIDTH)
    grad_frequency = tl.zeros((WIDTH,), tl.float32)
    grads += tl.program_id(0).to(tl.int64) * size
    sums = _load(kept, _plane(net, len(net.weights) - 1, lags, length, WIDTH)).T
    slope = cos_sin(frequency / TURN * sums)[0]
    for layer in tl.static_range(len(net.weights) - 1, -1, -1):
        grad *= slope
        grad_frequency += tl.sum(grad * sums, 0)
        grad *= frequency
        if layer > 0:
            sums = _load(kept, _plane(net, layer - 1, lags, length, WIDTH)).T
            slope, hidden = cos_sin(frequency / TURN * sums)
        else:
            hidden = _features(net, lags, length, INPUTS)
        block = _weight_block(net, layer, hidden.shape[1], WIDTH)
        _store(grads, block, _dot(grad.T, hidden))
        grads += net.width * (net.inputs if layer == 0 else net.width)
        tl.store(grads + units, tl.sum(grad, 0), mask=units < net.width)
        grads += net.width
        if layer > 0:
            grad = _dot(grad, _load(net.weights[layer], block))
    tl.store(grads + units, grad_frequency, mask=units < net.width)
