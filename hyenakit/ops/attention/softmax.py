"""What every kernel does to a tile of scores: bias, dropout and the statistics of the softmax.

Exponentials are in base 2, as the hardware's are. `cells` is a tuple (sample, head, query, key)
whose parts broadcast to the tile, so the same code serves a tile and its transpose.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.attention import tiles
from hyenakit.ops.attention.visibility import ALIGNMENT, Sight, Sizes, hide

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-3e38)  # Stands for a peak of -inf, which would give -inf - -inf = NaN.


class Scoring(NamedTuple):
    """How products become weights. Code for a bias or a seed that is None is compiled out."""

    scale: float
    dropout: float
    seed: Tensor | None  # One int64.
    bias: Tensor | None = None  # Its rows are padded to the alignment.
    sample_stride: int = 0  # The bias's strides, 0 where it broadcasts.
    head_stride: int = 0
    query_stride: int = 0
    key_stride: int = 0
    hidden: float = 0.0  # A bias this low hides its key.


class Statistics(NamedTuple):
    """Float32 values per query: (batch, heads, queries rounded up to the alignment).

    A weight is exp2(score - peak - log_sum). Without an additive bias the peak is part of
    `log_sums`; a row of biases near -1e9 would round the rest of that sum away.
    """

    log_sums: Tensor  # +inf for a query that sees no key, or does not exist.
    peaks: Tensor | None
    deltas: Tensor | None  # out . grad_out, which the backward pass fills.


@triton.jit
def _padded(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, ALIGNMENT) * ALIGNMENT


@triton.jit
def scores(
    rows: tl.tuple,
    columns: tl.tuple,
    cells: tl.tuple,
    start: tl.tensor,
    sight: Sight,
    scoring: Scoring,
    sizes: Sizes,
) -> tl.tuple:
    """The biased and masked scores of a block's rows with the columns from `start` on.

    They come with a factor that they still lack, as it is free in the exponent's multiply-add.
    """
    products, factor = tiles.pair_products(rows, columns), scoring.scale * LOG2_E
    if scoring.bias is not None:
        sample, head, query, key = cells
        row = sample.to(tl.int64) * scoring.sample_stride + head.to(tl.int64) * scoring.head_stride
        row += query.to(tl.int64) * scoring.query_stride
        address = scoring.bias + row + key.to(tl.int64) * scoring.key_stride
        inside = (query < sizes.queries) & (key < _padded(sizes.keys))
        bias = tl.load(address, mask=inside, other=0)
        if bias.dtype.is_floating():
            bias = bias.to(tl.float32)
            bias = tl.where(bias <= scoring.hidden, float("-inf"), bias * LOG2_E)
            products = tl.fma(products, tl.full(bias.shape, factor, tl.float32), bias)
            factor = 1.0
        else:
            products = tl.where(bias != 0, products, float("-inf"))
    return hide(products, start, sight), factor


@triton.jit
def weights(scores: tl.tuple, peak: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    """The softmax of what `scores` returns, from the statistics that the forward pass saved."""
    return tl.exp2(scores[0] * scores[1] - peak - log_sum)


@triton.jit
def _scrambled(x: tl.tensor) -> tl.tensor:
    """A bijection of 32 bits in which each bit of the input flips half of the output's."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit
def kept(cells: tl.tuple, scoring: Scoring, sizes: Sizes) -> tl.tensor:
    """Dropout's mask, a function of the seed and the cell, so that any tiling finds the same.

    Philox draws two keys for each head. A cell then costs one short hash instead of ten rounds.
    """
    sample, head, query, key = cells
    draws = tl.randint4x(tl.load(scoring.seed), sample * sizes.heads + head)
    of_query = _scrambled(query.to(tl.uint32) ^ draws[0].to(tl.uint32))
    of_key = _scrambled(key.to(tl.uint32) ^ draws[1].to(tl.uint32))
    threshold = tl.full((), scoring.dropout * 2.0**24, tl.float32).to(tl.uint32)
    return _scrambled(of_query + of_key) >> 8 >= threshold


@triton.jit
def boost(scoring: Scoring) -> tl.tensor:
    """What the weights that survive dropout are multiplied by."""
    return 1.0 if scoring.seed is None else 1.0 / (1.0 - scoring.dropout)


@triton.jit
def norm(total: tl.tensor, scoring: Scoring) -> tl.tensor:
    """What turns a query's weighted sum of values into its output."""
    return 1.0 / tl.where(total == 0, 1.0, total) * boost(scoring)


@triton.jit
def slots(place: tl.tuple, heads: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Where a block of queries has its statistics: a start, offsets, and which of them exist."""
    sample, head, start, queries = place
    padded, offsets = _padded(queries), tl.arange(0, ROWS)
    first = (sample * heads + head).to(tl.int64) * padded + start
    return first, offsets, offsets // ALIGNMENT * ALIGNMENT < padded - start


@triton.jit
def read(statistic: tl.tensor, slots: tl.tuple) -> tl.tensor:
    return tl.load(statistic + slots[0] + slots[1], mask=slots[2], other=0.0)


@triton.jit
def write(statistic: tl.tensor, slots: tl.tuple, values: tl.tensor) -> None:
    tl.store(statistic + slots[0] + slots[1], values, mask=slots[2])


@triton.jit
def save(statistics: Statistics, slots: tl.tuple, peak: tl.tensor, total: tl.tensor) -> None:
    """Store the statistics of some queries. A total of zero means that one saw no key."""
    blind = total == 0
    log_sum = tl.log2(tl.where(blind, 1.0, total))
    if statistics.peaks is None:
        log_sum += peak
    else:
        write(statistics.peaks, slots, tl.where(blind, 0.0, peak))
    write(statistics.log_sums, slots, tl.where(blind, float("inf"), log_sum))


@triton.jit
def restore(statistics: Statistics, slots: tl.tuple) -> tl.tuple:
    """The peaks and log-sums of some queries. Those without a slot read as zero."""
    log_sum = read(statistics.log_sums, slots)
    peak = tl.zeros_like(log_sum) if statistics.peaks is None else read(statistics.peaks, slots)
    return peak, log_sum
