"""The kernels of `cross_entropy`. A tile is BM rows of BN classes.

    logits = x @ weight.T        total = log(sum(exp(logits)))        loss = total - logits[target]
    grad = exp(logits - shift) - one_hot(target) / scale,  where scale = exp(shift - total)

Softmax needs a whole row before it can write any of it, which costs the logits two more trips over
the bus. But bfloat16 has float32's range, so `exponentials` writes exp(logits) straight from the
product, and leaves the division to whoever reads them. Tensor cores bound it.

`finish` adds up each row's tiles. Only if a total is too far from zero for the dtype does it make
its rows again, with that total for their shift.
"""

import math

import triton
import triton.language as tl

from hyenakit.ops.device.gemm.operands import Matrix
from hyenakit.ops.device.gemm.tiles import accumulate, addresses, corner, load, store

_BITS = tl.constexpr(math.log2(math.e))  # In a nat. The hardware's exponential is in base 2.
_LOWEST = tl.constexpr(-3e38)  # Unlike -inf, it can be subtracted from itself.


@triton.jit
def _logits(
    x: Matrix, weight: Matrix, at: tl.tuple, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    m, n, width, classes = at
    total = tl.zeros((BM, BN), tl.float32)
    total = accumulate(total, x, weight, m, n, 0, tl.cdiv(width, BK), BK, B_TRANSPOSED=True)
    return tl.where(n + tl.arange(0, BN)[None, :] < classes, total, float("-inf"))


@triton.jit
def _exp(values: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    return tl.exp2(values * _BITS - shifts[:, None] * _BITS)


@triton.jit(do_not_specialize=["rows", "columns", "classes", "width"])
def exponentials(
    x: Matrix,
    weight: Matrix,
    grad: Matrix,
    totals: tl.tensor,
    rows: int,
    columns: int,
    classes: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """`totals` has one for each column of tiles and each row."""
    tiles = tl.cdiv(rows, BM) * tl.cdiv(columns, BN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = corner(tile, rows, columns, BM, BN)
        logits = _logits(x, weight, (m, n, width, classes), BM, BN, BK)
        peaks = tl.maximum(tl.max(logits, 1), _LOWEST / 2)
        relative = _exp(logits, peaks)
        # By halves, so that two programs fit in a processor's shared memory.
        halves = (relative * tl.exp(peaks)[:, None]).reshape(BM, 2, BN // 2).permute(0, 2, 1)
        left, right = halves.split()
        store(grad, m, n, left)
        store(grad, m, n + BN // 2, right)
        at = m + tl.arange(0, BM)
        tl.store(totals + n // BN * rows + at, peaks + tl.log(tl.sum(relative, 1)), mask=at < rows)


@triton.jit
def _row_totals(totals: Matrix, m: int, BM: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    peaks, sums = tl.full((BM,), _LOWEST / 2, tl.float32), tl.zeros((BM,), tl.float32)
    for first in range(0, totals.rows, BK):
        at, inside = addresses(totals, first + tl.arange(0, BK), m + tl.arange(0, BM))
        parts = tl.load(at, mask=inside, other=_LOWEST)
        higher = tl.maximum(peaks, tl.max(parts, 0))
        sums = sums * tl.exp(peaks - higher) + tl.sum(tl.exp(parts - higher[None, :]), 0)
        peaks = higher
    return tl.where(m + tl.arange(0, BM) < totals.columns, peaks + tl.log(sums), 0.0)


@triton.jit
def _target_logits(
    x: Matrix, weight: Matrix, m: int, targets: tl.tensor, BK: tl.constexpr
) -> tl.tensor:
    products = tl.zeros((targets.shape[0], BK), tl.float32)
    for first in range(0, x.columns, BK):
        at, inside = addresses(weight, targets, first + tl.arange(0, BK))
        chosen = tl.load(at, mask=inside, other=0.0).to(tl.float32)
        products += chosen * load(x, m, first, targets.shape[0], BK)
    return tl.sum(products, 1)


@triton.jit(do_not_specialize=["classes"])
def finish(
    x: Matrix,
    weight: Matrix,
    grad: Matrix,
    totals: Matrix,
    targets: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    classes: int,
    REACH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """A total within REACH of zero needs no shift."""
    m = tl.program_id(0) * BM
    total, shifts = _row_totals(totals, m, BM, BN), tl.zeros((BM,), tl.float32)
    if tl.max(tl.abs(total)) > REACH:
        shifts = total
        for n in range(0, grad.columns, BN):
            logits = _logits(x, weight, (m, n, x.columns, classes), BM, BN, BK)
            store(grad, m, n, _exp(logits, shifts))
        tl.debug_barrier()  # Other threads write the targets' entries.

    at = m + tl.arange(0, BM)
    target = tl.load(targets + at, mask=at < x.rows, other=-1)
    counted, known = target >= 0, target < classes
    loss = total - _target_logits(x, weight, m, tl.maximum(target, 0), BN)
    loss = tl.where(known, tl.maximum(loss, 0.0, tl.PropagateNan.ALL), float("nan"))
    tl.store(losses + at, tl.where(counted, loss, 0.0), mask=at < x.rows)
    tl.store(scales + at, tl.where(counted, tl.exp(shifts - total), 0.0), mask=at < x.rows)
    entry = tl.exp(total - shifts) * (tl.exp(-loss) - 1)
    tl.store(grad.data + at.to(tl.int64) * grad.stride + target, entry, mask=counted & known)
