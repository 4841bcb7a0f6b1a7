"""Device functions on the tiles of a matrix product.

A matrix is a tensor descriptor or a `Matrix`; see `operands.operand`. Either way a tile may hang
over the edge, where it loads zeros and stores nothing.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.arithmetic import rounded
from hyenakit.ops.device.gemm.operands import Matrix

_BAND = tl.constexpr(8)


@triton.jit
def corner(tile: int, rows: int, columns: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """Where a tile starts. Tiles run down bands of rows, so that a wave's operands stay in L2."""
    per_band = _BAND * tl.cdiv(columns, BN)
    top, within = tile // per_band * _BAND, tile % per_band
    height = tl.minimum(tl.cdiv(rows, BM) - top, _BAND)
    return (top + within % height) * BM, within // height * BN


@triton.jit
def corner_in_memory_order(tile: int, columns: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(columns, BN)
    return tile // across * BM, tile % across * BN


@triton.jit
def addresses(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Pointers to these rows and columns, and which of them lie inside the matrix."""
    rows, columns = rows[:, None], columns[None, :]
    inside = (rows < matrix.rows) & (columns < matrix.columns)
    return matrix.data + rows.to(tl.int64) * matrix.stride + columns, inside


@triton.jit
def load(
    matrix: Matrix,
    row: int,
    column: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of `matrix`, or of its transpose."""
    if TRANSPOSED:
        return _load(matrix, column, row, COLUMNS, ROWS).T
    else:
        return _load(matrix, row, column, ROWS, COLUMNS)


@triton.jit
def _load(
    matrix: Matrix, row: int, column: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        at, inside = addresses(matrix, row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS))
        return tl.load(at, mask=inside, other=0.0)


@triton.jit
def store(matrix: Matrix, row: int, column: int, tile: tl.tensor) -> None:
    if isinstance(matrix, tl.tensor_descriptor):
        matrix.store([row, column], rounded(tile, matrix.dtype))
    else:
        rows, columns = row + tl.arange(0, tile.shape[0]), column + tl.arange(0, tile.shape[1])
        at, inside = addresses(matrix, rows, columns)
        tl.store(at, rounded(tile, at.dtype.element_ty), mask=inside)


@triton.jit
def one_of(index: int, first: Matrix, second: Matrix | None, third: Matrix | None) -> Matrix:
    """Descriptors cannot come in a tuple, so a kernel takes one or three by name."""
    if second is not None:
        if index == 1:
            first = second
        if index == 2:
            first = third
    return first


@triton.jit
def accumulate(
    total: tl.tensor,
    a: Matrix,
    b: Matrix,
    m: int,
    n: int,
    first: int,
    end: int,
    BK: tl.constexpr,
    A_TRANSPOSED: tl.constexpr = False,
    B_TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """`total` plus the tile at (m, n) of a @ b, over the steps from `first` up to `end`."""
    for step in range(first, end):
        left = load(a, m, step * BK, total.shape[0], BK, A_TRANSPOSED)
        right = load(b, step * BK, n, BK, total.shape[1], B_TRANSPOSED)
        total = tl.dot(left, right, total)
    return total
