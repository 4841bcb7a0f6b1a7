"""The kernel of `cross_entropy`. A program takes one row, in tiles of (LANES, RUN) logits.

The first pass gives each lane its own running peak and sum of exponentials, so that no thread
waits for another. The second reads the row again, from L2, and writes the gradient. Memory bounds
it: the logits cross the bus once, and so does their gradient.
"""

import math

import triton
import triton.language as tl

from hyenakit.ops.device.signals import RUN

_LOWEST = tl.constexpr(-3e38)  # Unlike -inf, it can be subtracted from itself.
_BITS = tl.constexpr(math.log2(math.e))  # In a nat. The hardware's exponential is in base 2.


@triton.jit
def _logits(
    row: tl.tensor, at: tl.tensor, columns: int, classes: int, KEEP: tl.constexpr
) -> tl.tensor:
    """Masked by `columns`, which is a round number, so that loads stay wide."""
    values = tl.load(row + at, mask=at < columns, eviction_policy=KEEP).to(tl.float32)
    return tl.where(at < classes, values, float("-inf"))


@triton.jit
def _exp(values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp2((values - peak) * _BITS)


@triton.jit(do_not_specialize=["classes"])
def loss_and_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    columns: int,
    classes: int,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, grad, target = logits + row * columns, grad + row * columns, tl.load(targets + row)
    tile = tl.arange(0, LANES)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    peaks, sums = tl.full((LANES, 1), _LOWEST, tl.float32), tl.zeros((LANES, 1), tl.float32)
    for first in range(0, columns, LANES * RUN):
        values = _logits(logits, first + tile, columns, classes, "evict_last")
        higher = tl.maximum(peaks, tl.max(values, 1, keep_dims=True))
        sums = sums * tl.exp(peaks - higher) + tl.sum(_exp(values, higher), 1, keep_dims=True)
        peaks = higher
    peak = tl.max(peaks)
    total = tl.sum(sums * tl.exp(peaks - peak))

    counted, known = target >= 0, target < classes
    wanted = tl.load(logits + target, mask=counted & known, other=float("nan")).to(tl.float32)
    tl.store(losses + row, tl.where(counted, tl.log(total) - (wanted - peak), 0.0))
    share = tl.where(counted, 1 / total, 0.0)
    for first in range(0, columns, LANES * RUN):
        at = first + tile
        p = _exp(_logits(logits, at, columns, classes, "evict_first"), peak) * share
        tl.store(grad + at, p, mask=at < columns, eviction_policy="evict_first")
    tl.debug_barrier()  # Another thread has written there.
    tl.store(grad + target, _exp(wanted, peak) * share - 1, mask=counted & known)
