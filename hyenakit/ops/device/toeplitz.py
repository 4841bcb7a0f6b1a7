"""Device functions for filtering a chunk by a matrix product, and for that matrix's gradient."""

import triton
import triton.language as tl

from hyenakit.ops.device.arithmetic import power_of_two_below
from hyenakit.ops.runtime import convolution

CHUNK = tl.constexpr(convolution.CHUNK)


@triton.jit
def filter_scale(k: tl.tensor, taps: int, skip: tl.tensor, MOST_TAPS: tl.constexpr) -> tl.tensor:
    """What to divide a filter by so that it keeps its digits in float16."""
    lags = tl.arange(0, MOST_TAPS)
    peak = tl.max(tl.abs(tl.load(k + lags, mask=lags < taps, other=0.0).to(tl.float32)))
    return power_of_two_below(peak + tl.abs(skip))


@triton.jit
def toeplitz_block(filter: tl.tuple, OFFSET: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The matrix that takes a chunk of inputs to the chunk of outputs OFFSET positions later.

    `filter` is (pointer to the taps, their number, skip, scale), and the result is over the scale.
    """
    k, taps, skip, scale = filter
    lags = tl.arange(0, CHUNK)[None, :] - tl.arange(0, CHUNK)[:, None] + OFFSET
    block = tl.load(k + lags, mask=(lags >= 0) & (lags < taps), other=0.0).to(tl.float32)
    return ((block + tl.where(lags == 0, skip, 0.0)) * (1 / scale)).to(dtype)


@triton.jit
def lag_sums(block: tl.tensor, diagonals: tl.tensor) -> tl.tensor:
    """Sum the gradient of a `toeplitz_block` along each of `diagonals`, 0 being the main one."""
    columns = tl.arange(0, CHUNK)[:, None] + diagonals[None, :]
    inside = (columns >= 0) & (columns < CHUNK)
    return tl.sum(tl.where(inside, tl.gather(block, tl.where(inside, columns, 0), 1), 0.0), 0)


@triton.jit
def optional_scalar(values: tl.tensor | None, index: int) -> tl.tensor:
    if values is None:
        return tl.zeros((), tl.float32)
    else:
        return tl.load(values + index).to(tl.float32)
