"""Adding up float32 partial sums in a fixed order, so that results repeat bit for bit.

out[i] = sum over p of parts[p, i], rounded once. A program takes COLUMNS of `out`, and PARTS
parts a step. The parts come from L2, so little more than the launch bounds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.gemm.operands import Matrix
from hyenakit.ops.device.gemm.tiles import load
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.launch import launch

# Parts and columns of a tile: for a few parts of a matrix, and for many parts of a vector.
_MATRIX, _VECTOR = (8, 512), (128, 32)
_LONGEST_VECTOR = 2**15


def summed(parts: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`parts.sum(0)` in `dtype`, for a third of the host's time."""
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    sum_parts(parts.flatten(1), out)
    return out


def sum_parts(parts: Tensor, out: Tensor) -> None:
    """Fill a dense `out`, in memory order, with the sum of the contiguous (parts, out.numel())."""
    count, size = parts.shape
    depth, columns = _VECTOR if size <= _LONGEST_VECTOR else _MATRIX
    programs = ceil_div(size, columns)
    launch(_sum_parts, programs, out.device, parts, out, count, size, PARTS=depth, COLUMNS=columns)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(
    parts: tl.tensor,
    out: tl.tensor,
    count: int,
    size: int,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, total = tl.program_id(0) * COLUMNS, tl.zeros((PARTS, COLUMNS), tl.float32)
    for part in range(0, count, PARTS):
        total += load(Matrix(parts, count, size, size), part, start, PARTS, COLUMNS)
    columns = start + tl.arange(0, COLUMNS)
    tl.store(out + columns, tl.sum(total, 0), mask=columns < size)
