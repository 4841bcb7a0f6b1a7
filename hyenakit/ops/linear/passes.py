"""The launches of `linear`, and their tunings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyenakit.ops.device.gemm.operands import column_major, operand
from hyenakit.ops.device.gemm.partial_sums import sum_parts
from hyenakit.ops.device.gemm.tiling import Tiling
from hyenakit.ops.linear import kernels
from hyenakit.ops.runtime.cards import card, ceil_div
from hyenakit.ops.runtime.launch import launch

_HOPPER = Tiling(128, 256, 64, warps=8, stages=3)
_SMALLER_CARDS = Tiling(128, 128, 32, warps=8, stages=4)

_MOST_WAVES = 4
_FEWEST_STEPS = 8
_STEPS_PER_PART = 16  # Writing a float32 tile and reading it back takes about as long.


def parameter_grads(
    streams: Sequence[Tensor], x: Tensor, grad_weight: Tensor, grad_bias: Tensor
) -> None:
    """Fill both gradients, which are dense. The output's is one stream, or on Hopper three."""
    (rows, features), width, transposed = streams[0].shape, x.shape[1], column_major(streams[0])
    if rows == 0:
        grad_weight.zero_()
        grad_bias.zero_()
        return
    tiling = _HOPPER if card(x.device).large_tiles else _SMALLER_CARDS
    tiles = len(streams) * tiling.tiles(features, width)
    splits = _splits(tiles, ceil_div(rows, tiling.depth), tiling.wave(x.device))
    weight_parts = grad_weight if splits == 1 else _parts(splits, grad_weight)
    bias_parts = _parts(splits * ceil_div(width, tiling.columns), grad_bias)
    launch(
        kernels.parameter_grads,
        splits * tiles,
        x.device,
        *(operand(grad, tiling.depth, tiling.rows, transposed=transposed) for grad in streams),
        *[None] * (3 - len(streams)),
        operand(x, tiling.depth, tiling.columns, transposed=column_major(x)),
        *(weight_parts, bias_parts, rows, features, width, splits),
        GRAD_TRANSPOSED=transposed,
        X_TRANSPOSED=column_major(x),
        WEIGHT_TRANSPOSED=column_major(grad_weight),
        **tiling.options(),
    )
    if splits > 1:
        sum_parts(weight_parts, grad_weight)
    sum_parts(bias_parts, grad_bias)


def _splits(tiles: int, steps: int, wave: int) -> int:
    """Into how many stretches to cut each tile's steps, so that the last wave ends soonest."""

    def duration(splits: int) -> int:
        per_program = ceil_div(steps, splits) + (_STEPS_PER_PART if splits > 1 else 0)
        return ceil_div(tiles * splits, wave) * per_program

    filling = (waves * wave // tiles for waves in range(_MOST_WAVES + 1))
    return min((max(1, min(splits, steps // _FEWEST_STEPS)) for splits in filling), key=duration)


def _parts(count: int, whole: Tensor) -> Tensor:
    return whole.new_empty(count, whole.numel(), dtype=torch.float32)
