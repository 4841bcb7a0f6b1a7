"""The kernel of `projection`: out = weight @ x.T + bias[:, None].

cuBLAS fuses a bias only along the output's contiguous dimension, and PyTorch's `addmm` otherwise
takes twice as long as the bare product. Here one program per processor walks over (BM, BN) tiles,
channels first so that neighbours share x in L2. Tensor cores bound it.
"""

import triton
import triton.language as tl

from hyenakit.ops.arithmetic import rounded


@triton.jit(do_not_specialize=["channels", "tokens", "width"])
def biased_product(
    weight: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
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
        for step in range(tl.cdiv(width, BK)):
            total = tl.dot(weight.load([m, step * BK]), x.load([n, step * BK]).T, total)
        rows = m + tl.arange(0, BM)
        total += tl.load(bias + rows, mask=rows < channels)[:, None]
        out.store([m, n], rounded(total, bias.dtype.element_ty))
