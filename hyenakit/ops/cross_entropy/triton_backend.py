"""The Triton backend of `cross_entropy`, as a PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.device.gemm.operands import ALIGNMENT, by_pointer, operand
from hyenakit.ops.device.gemm.tiling import Tiling
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card, ceil_div
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator

_HOPPER = Tiling(128, 128, 64, warps=4, stages=3, residents=2)
_SMALLER_CARDS = Tiling(128, 128, 32, warps=8, stages=3)
_FINISHING = Tiling(32, 128, 64, warps=4, stages=2)
_REACH = {torch.bfloat16: 40.0, torch.float16: 2.0}  # In nats, well within each one's range.


def refuses(x: Tensor, weight: Tensor, *_: Any) -> str | None:
    if weight.shape[0] % ALIGNMENT:
        return "needs a weight that is padded to a multiple of 8 rows"
    return triton_support.refusal(x)


@operator("cross_entropy")
def cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    from hyenakit.ops.cross_entropy.kernels import exponentials, finish

    (rows, width), columns = x.shape, len(weight)
    losses, grad, scales = outputs = _empty_outputs(x, weight)
    if rows == 0:
        return outputs
    tiling = _HOPPER if card(x.device).large_tiles else _SMALLER_CARDS
    totals = losses.new_empty(ceil_div(columns, tiling.columns), rows)
    launch(
        exponentials,
        min(tiling.wave(x.device), tiling.tiles(rows, columns)),
        x.device,
        operand(x, tiling.rows, tiling.depth),
        operand(weight, tiling.columns, tiling.depth),
        operand(grad, tiling.rows, tiling.columns // 2),
        *(totals, rows, columns, classes, width),
        **tiling.options(),
    )
    launch(
        finish,
        ceil_div(rows, _FINISHING.rows),
        x.device,
        *map(by_pointer, (x.contiguous(), weight.contiguous(), grad, totals)),
        *(targets.contiguous(), losses, scales, classes, _REACH[x.dtype]),
        **_FINISHING.options(),
    )
    return outputs


@cross_entropy.register_fake
def _empty_outputs(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    losses = x.new_empty(x.shape[0], dtype=torch.float32)
    return losses, x.new_empty(x.shape[0], weight.shape[0]), torch.empty_like(losses)
