"""The kernels of `swiglu`. A tile is BM rows of BN hidden units.

    gate, value = x @ w12.T + b12        grad_hidden = grad_y @ w3
    hidden = silu(gate) * value          grad_gate   = grad_hidden * value * silu'(gate)
                                         grad_value  = grad_hidden * silu(gate)

`fused_forward` stacks a tile's gate and value weights into one operand, so one product of
(BM, 2 * BN) gives both from a single load of x. Tensor cores bound it.

`fused_backward` ends the product grad_y @ w3 with both gradients, the hidden values again, and each
tile's column sums for the biases. It moves five hidden-width tensors, which takes about as long as
the product, so programs share a processor and one's epilogue overlaps another's loop.

The pointwise kernels are those epilogues alone, for products from cuBLAS. Memory bounds them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.arithmetic import rounded
from hyenakit.ops.gemm.operands import Matrix
from hyenakit.ops.gemm.tiles import accumulate, addresses, corner, halves, load, store
from hyenakit.ops.swiglu.activation import activate, differentiate


class Epilogue(NamedTuple):
    """The contiguous tensors of the backward pass. Those that are None are not computed."""

    projections: Tensor  # (rows, 2 * units)
    grad_projections: Tensor
    hidden: Tensor | None  # (rows, units)
    sums: Tensor | None  # (rows / BM, 2 * units + features): each tile's share of b12's and b3's


@triton.jit
def _stacked(w12: Matrix, n: int, k: int, BN: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """The gate's weights for the units from n on, above the value's: (2 * BN, BK)."""
    if isinstance(w12, tl.tensor_descriptor):
        return w12.load([0, n, k]).reshape(2 * BN, BK)
    else:
        rows = tl.arange(0, 2 * BN)
        at, inside = addresses(w12, n + rows % BN + rows // BN * (w12.rows // 2), k + tl.arange(0, BK))
        return tl.load(at, mask=inside, other=0.0)


@triton.jit
def _sides(packed: tl.tensor, rows: int, units: int) -> tl.tuple:
    """The gate's and the value's halves of a contiguous (rows, 2 * units)."""
    return Matrix(packed, rows, units, 2 * units), Matrix(packed + units, rows, units, 2 * units)


@triton.jit(do_not_specialize=["rows", "width"])
def fused_forward(
    x: Matrix,
    w12: Matrix,
    b12: tl.tensor | None,
    gates: Matrix | None,
    values: Matrix | None,
    hidden: Matrix,
    rows: int,
    width: int,
    units: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    tiles = tl.cdiv(rows, BM) * tl.cdiv(units, BN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = corner(tile, rows, units, BM, BN)
        both = tl.zeros((BM, 2 * BN), tl.float32)
        for step in range(tl.cdiv(width, BK)):
            weights = _stacked(w12, n, step * BK, BN, BK)
            both = tl.dot(load(x, m, step * BK, BM, BK), weights.T, both)
        gate, value = halves(both)
        if b12 is not None:
            columns = n + tl.arange(0, BN)
            gate += tl.load(b12 + columns, mask=columns < units)[None, :]
            value += tl.load(b12 + units + columns, mask=columns < units)[None, :]
        if gates is not None:
            store(gates, m, n, gate)
            store(values, m, n, value)
        store(hidden, m, n, activate(gate, value))


@triton.jit(do_not_specialize=["rows"])
def pointwise_forward(
    projections: tl.tensor,
    hidden: tl.tensor,
    rows: int,
    units: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    units = units // ALIGNED * ALIGNED
    m, n = _in_memory_order(units, BM, BN)
    gates, values = _sides(projections, rows, units)
    tile = activate(load(gates, m, n, BM, BN), load(values, m, n, BM, BN))
    store(Matrix(hidden, rows, units, units), m, n, tile)


@triton.jit
def _in_memory_order(units: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(units, BN)
    return tl.program_id(0) // across * BM, tl.program_id(0) % across * BN


@triton.jit
def _store_sums(sums: tl.tensor, start: int, end: int, tile: tl.tensor) -> None:
    columns = start + tl.arange(0, tile.shape[1])
    tl.store(sums + columns, tl.sum(tile.to(tl.float32), 0), mask=columns < end)


@triton.jit
def _finish(io: Epilogue, sizes: tl.tuple, m: int, n: int, grad_hidden: tl.tensor) -> None:
    """Everything that follows from one tile of the hidden values' gradient."""
    BM: tl.constexpr = grad_hidden.shape[0]
    BN: tl.constexpr = grad_hidden.shape[1]
    rows, units, features = sizes
    gates, values = _sides(io.projections, rows, units)
    gate, value = load(gates, m, n, BM, BN), load(values, m, n, BM, BN)
    hidden, grad_gate, grad_value = differentiate(gate, value, grad_hidden)
    if io.hidden is not None:
        store(Matrix(io.hidden, rows, units, units), m, n, hidden)
    grad_gates, grad_values = _sides(io.grad_projections, rows, units)
    store(grad_gates, m, n, grad_gate)
    store(grad_values, m, n, grad_value)
    if io.sums is not None:
        sums = io.sums + (m // BM).to(tl.int64) * (2 * units + features)
        _store_sums(sums, n, units, grad_gate)
        _store_sums(sums + units, n, units, grad_value)


@triton.jit
def _sum_grad_y(
    io: Epilogue,
    sizes: tl.tuple,
    grad_y: Matrix,
    m: int,
    turn: int,
    turns: int,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The sums for b3. The programs of a row of tiles take turns along the columns of grad_y."""
    _, units, features = sizes
    if io.sums is not None:
        sums = io.sums + (m // BM).to(tl.int64) * (2 * units + features) + 2 * units
        for step in tl.range(turn, tl.cdiv(features, BK), turns, num_stages=1):
            _store_sums(sums, step * BK, features, load(grad_y, m, step * BK, BM, BK))


@triton.jit(do_not_specialize=["rows"])
def fused_backward(
    grad_y: Matrix,
    w3: Matrix,
    io: Epilogue,
    rows: int,
    units: int,
    features: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """The epilogue takes SLICE columns at a time, since a whole tile's would not fit in registers."""
    units = units // ALIGNED * ALIGNED
    sizes = rows, units, features
    m, n = corner(tl.program_id(0), rows, units, BM, BN)
    total = tl.zeros((BM, BN), tl.float32)
    total = accumulate(total, grad_y, w3, m, n, 0, tl.cdiv(features, BK), BK)
    _finish_in_slices(io, sizes, m, n, rounded(total, io.projections.dtype.element_ty), SLICE)
    _sum_grad_y(io, sizes, grad_y, m, n // BN, tl.cdiv(units, BN), BM, BK)


@triton.jit
def _finish_in_slices(
    io: Epilogue, sizes: tl.tuple, m: int, n: int, grad_hidden: tl.tensor, SLICE: tl.constexpr
) -> None:
    if grad_hidden.shape[1] == SLICE:
        _finish(io, sizes, m, n, grad_hidden)
    else:
        left, right = halves(grad_hidden)
        _finish_in_slices(io, sizes, m, n, left, SLICE)
        _finish_in_slices(io, sizes, m, n + left.shape[1], right, SLICE)


@triton.jit(do_not_specialize=["rows"])
def pointwise_backward(
    grad_y: tl.tensor,
    grad_hidden: tl.tensor,
    io: Epilogue,
    rows: int,
    units: int,
    features: int,
    grad_y_stride: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    units = units // ALIGNED * ALIGNED
    sizes = rows, units, features
    m, n = _in_memory_order(units, BM, BN)
    _finish(io, sizes, m, n, load(Matrix(grad_hidden, rows, units, units), m, n, BM, BN))
    grad_y = Matrix(grad_y, rows, features, grad_y_stride)
    _sum_grad_y(io, sizes, grad_y, m, n // BN, tl.cdiv(units, BN), BM, BN)
