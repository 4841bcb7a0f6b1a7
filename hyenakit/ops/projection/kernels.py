"""The kernels of `projection`: out = weight @ x.T + bias[:, None], and the gradient of x.

cuBLAS fuses a bias only along the output's contiguous dimension, and PyTorch's `addmm` otherwise
takes twice as long as the bare product. Here one program per processor walks over (BM, BN) tiles,
channels first so that neighbours share x in L2. Tensor cores bound it.

The gradient is one product over three streams that lie apart, where cuBLAS would make three and
read and write their sum each time. It takes only descriptors.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.gemm.operands import Matrix
from hyenakit.ops.device.gemm.tiles import accumulate, load, one_of, store


@triton.jit(do_not_specialize=["channels", "tokens", "width"])
def biased_product(
    weight: Matrix,
    x: Matrix,
    bias: tl.tensor,
    out: Matrix,
    channels: int,
    tokens: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    height = tl.cdiv(channels, BM)
    tiles = height * tl.cdiv(tokens, BN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = tile % height * BM, tile // height * BN
        total = tl.zeros((BM, BN), tl.float32)
        total = accumulate(total, weight, x, m, n, 0, tl.cdiv(width, BK), BK, B_TRANSPOSED=True)
        rows = m + tl.arange(0, BM)
        total += tl.load(bias + rows, mask=rows < channels)[:, None]
        store(out, m, n, total)


@triton.jit(do_not_specialize=["channels", "tokens", "width"])
def input_grad(
    first: Matrix,
    second: Matrix,
    third: Matrix,
    weight: Matrix,
    out: Matrix,
    channels: int,
    tokens: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = [first; second; third].T @ weight, for three gradients of (channels, tokens)."""
    across, steps = tl.cdiv(width, BN), tl.cdiv(channels, BK)
    tiles = tl.cdiv(tokens, BM) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = tile // across * BM, tile % across * BN
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(3 * steps):
            stream = (step >= steps).to(tl.int32) + (step >= 2 * steps).to(tl.int32)
            k = (step - stream * steps) * BK
            grad = load(one_of(stream, first, second, third), m, k, BM, BK, TRANSPOSED=True)
            total = tl.dot(grad, weight.load([stream, k, n]).reshape(BK, BN), total)
        store(out, m, n, total)
