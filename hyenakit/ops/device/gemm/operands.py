"""Matrices as kernels take them: by tensor descriptor on Hopper, and by pointer elsewhere."""

from typing import Any, NamedTuple

from torch import Tensor

from hyenakit.ops.runtime.cards import card, ceil_div

ALIGNMENT = 8  # Wide loads and tensor descriptors need rows that start on 16 bytes.


class Matrix(NamedTuple):
    """A row-major matrix, for a kernel to reach through pointers."""

    data: Tensor
    rows: int
    columns: int
    stride: int


def empty_aligned(like: Tensor, rows: int, columns: int) -> Tensor:
    """An uninitialised row-major matrix whose rows start on 16 bytes."""
    return like.new_empty_strided((rows, columns), (ceil_div(columns, ALIGNMENT) * ALIGNMENT, 1))


def aligned(matrix: Tensor) -> Tensor:
    """`matrix`, copied only if it is not row-major with rows that start on 16 bytes."""
    stride, step = matrix.stride()
    row_major = step == 1 and stride >= matrix.shape[1]
    if row_major and stride % ALIGNMENT == matrix.data_ptr() % 16 == 0:
        return matrix
    return empty_aligned(matrix, *matrix.shape).copy_(matrix)


def column_major(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) > 1


def by_pointer(matrix: Tensor) -> Matrix:
    return Matrix(matrix, len(matrix), matrix.shape[1], matrix.stride(0))


def operand(matrix: Tensor, *tile: int, transposed: bool = False, parts: int = 1) -> Any:
    """`matrix` or its transpose, for a kernel that loads or stores `tile` (rows, columns) at once.

    A matrix that is not `aligned` is copied, so one that the kernel stores to must be.
    With the matrix's rows in equal `parts`, a tile is (how many of those, rows, columns).
    Triton can emulate descriptors on older cards, but then loads 2 bytes at a time, and none ahead.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor

    if transposed:
        matrix, tile = matrix.T, tile[::-1]
    matrix = aligned(matrix)
    if not card(matrix.device).large_tiles:
        return by_pointer(matrix)
    (rows, columns), stride = matrix.shape, matrix.stride(0)
    if parts == 1:
        return TensorDescriptor(matrix, [rows, columns], [stride, 1], list(tile))
    rows //= parts
    return TensorDescriptor(matrix, [parts, rows, columns], [rows * stride, stride, 1], list(tile))
