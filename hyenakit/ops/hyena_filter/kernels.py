"""The kernels of `hyena_filter`: the sine network, its readout and the window, in one pass.

A program takes BLOCK lags through the network as a (BLOCK, WIDTH) tile, then loops over the
readout's rows, so the taps are written once and the window never is. The backward pass reads
their gradient twice: summed over rows for the network, and over lags for the readout. Each
product is three TF32 products, which is as accurate as float32, and those bound the speed.
The loops over layers are not unrolled, since each product takes a second or two to compile.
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
def _of_layer(pointers: tl.tuple, layer: int) -> tl.tensor:
    chosen = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        if layer == index:
            chosen = pointers[index]
    return chosen


@triton.jit
def _weight_block(net: Network, layer: int, WIDTH: tl.constexpr) -> tl.tuple:
    """And the weight's size."""
    fan_in, units = tl.where(layer == 0, net.inputs, net.width), tl.arange(0, WIDTH)
    return _block(units, units, net.width, fan_in), net.width * fan_in


@triton.jit
def _features(net: Network, lags: tl.tensor, length: int, WIDTH: tl.constexpr) -> tl.tensor:
    return _load(net.features, _block(lags, tl.arange(0, WIDTH), length, net.inputs))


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
    WIDTH: tl.constexpr,
) -> None:
    """Write the taps `k`; and to `kept`, each sine's argument and the last layer's output."""
    lags = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    hidden = _features(net, lags, length, WIDTH)
    frequency = _unit_values(net.frequency, net, WIDTH)
    for layer in tl.range(len(net.weights), num_stages=1):
        weight = _load(_of_layer(net.weights, layer), _weight_block(net, layer, WIDTH)[0])
        sums = _dot(hidden, weight.T) + _unit_values(_of_layer(net.biases, layer), net, WIDTH)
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
    for step in tl.range(len(net.weights), num_stages=1):
        layer = len(net.weights) - 1 - step
        sums = _load(kept, _plane(net, layer, lags, length, WIDTH)).T
        grad *= cos_sin(frequency / TURN * sums)[0]
        grad_frequency += tl.sum(grad * sums, 0)
        grad *= frequency
        if layer > 0:
            before = _load(kept, _plane(net, layer - 1, lags, length, WIDTH)).T
            hidden = cos_sin(frequency / TURN * before)[1]
        else:
            hidden = _features(net, lags, length, WIDTH)
        block, count = _weight_block(net, layer, WIDTH)
        _store(grads, block, _dot(grad.T, hidden))
        tl.store(grads + count + units, tl.sum(grad, 0), mask=units < net.width)
        grads += count + net.width
        grad = _dot(grad, _load(_of_layer(net.weights, layer), block))
    tl.store(grads + units, grad_frequency, mask=units < net.width)
