"""The kernel of `linear`: grad_weight = grad_y.T @ x, and grad_bias = grad_y.T @ 1.

A program owns a (BM, BN) tile of grad_weight, and one of `splits` stretches of the rows: a small
weight has too few tiles to fill the card. Both operands may be row- or column-major.

The bias's gradient is a second, narrow product with a block of ones, from the tile of grad_y that
is already in shared memory. All programs along a row of tiles load the same grad_y, so they take
turns: each sums an equal share of the steps, and none finishes late. Tensor cores bound it.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.gemm.operands import Matrix
from hyenakit.ops.device.gemm.tiles import accumulate, corner, load, one_of, store

_ONES = tl.constexpr(16)  # The narrowest operand of a product.


@triton.jit
def _share(first: int, end: int, index: int, shares: int) -> tl.tuple:
    """One of `shares` consecutive stretches of the steps from `first` up to `end`."""
    length = tl.cdiv(end - first, shares)
    start = tl.minimum(first + index * length, end)
    return start, tl.minimum(start + length, end)


@triton.jit(do_not_specialize=["rows", "splits"])
def parameter_grads(
    grad_y: Matrix,
    second: Matrix | None,
    third: Matrix | None,
    x: Matrix,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    rows: int,
    features: int,
    width: int,
    splits: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GRAD_TRANSPOSED: tl.constexpr,
    X_TRANSPOSED: tl.constexpr,
    WEIGHT_TRANSPOSED: tl.constexpr,
) -> None:
    """`grad_weight` has a part for each split, and `grad_bias` for each split and tile column.

    With a `second` and a `third`, grad_y is the three side by side, each of `features` columns.
    """
    STREAMS: tl.constexpr = 1 if second is None else 3
    turns = tl.cdiv(width, BN)
    tiles = tl.cdiv(features, BM) * turns
    part, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    split, stream = part // STREAMS, part % STREAMS
    grad_y = one_of(stream, grad_y, second, third)
    m, n = corner(tile, features, width, BM, BN)
    first, end = _share(0, tl.cdiv(rows, BK), split, splits)
    turn, turn_end = _share(first, end, n // BN, turns)

    FLIPPED: tl.constexpr = not GRAD_TRANSPOSED  # The product's left operand is grad_y.T.
    total, sums = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, _ONES), tl.float32)
    total = accumulate(total, grad_y, x, m, n, first, turn, BK, FLIPPED, X_TRANSPOSED)
    for step in range(turn, turn_end):
        left = load(grad_y, m, step * BK, BM, BK, FLIPPED)
        total = tl.dot(left, load(x, step * BK, n, BK, BN, X_TRANSPOSED), total)
        sums = tl.dot(left, tl.full((BK, _ONES), 1, left.dtype), sums)
    total = accumulate(total, grad_y, x, m, n, turn_end, end, BK, FLIPPED, X_TRANSPOSED)

    grad_weight += part.to(tl.int64) * features * width
    if WEIGHT_TRANSPOSED:
        store(Matrix(grad_weight, width, features, features), n, m, total.T)
    else:
        store(Matrix(grad_weight, features, width, width), m, n, total)
    grad_bias += ((split * turns + n // BN) * STREAMS + stream) * features
    columns = m + tl.arange(0, BM)
    tl.store(grad_bias + columns, tl.sum(sums, 1) / _ONES, mask=columns < features)
