"""The launches of `swiglu`, and their tunings."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyenakit.ops.gemm.operands import ALIGNMENT, aligned, operand
from hyenakit.ops.gemm.partial_sums import sum_parts
from hyenakit.ops.gemm.tiling import Tiling
from hyenakit.ops.launch import card, ceil_div, launch
from hyenakit.ops.swiglu import kernels
from hyenakit.ops.swiglu.kernels import Epilogue


class Plan(NamedTuple):
    """The tilings of the fused kernels on one kind of card."""

    forward: dict[Tiling, float]  # With the time that each takes for the same work.
    backward: Tiling
    slice: int


class Pointwise(NamedTuple):
    rows: int
    columns: int
    warps: int


_HOPPER = Plan(
    forward={
        Tiling(128, 128, 64, warps=8, stages=4): 1.0,
        Tiling(128, 64, 64, warps=4, stages=3, residents=2): 1.1,
    },
    backward=Tiling(128, 128, 64, warps=4, stages=3, residents=2),
    slice=64,
)
_SMALLER_CARDS = Plan(
    forward={Tiling(128, 64, 32, warps=8, stages=4): 1.0},
    backward=Tiling(128, 128, 32, warps=8, stages=3, residents=2),
    slice=32,
)
_POINTWISE_FORWARD = Pointwise(8, 256, warps=4)
_POINTWISE_BACKWARD = Pointwise(64, 64, warps=4)


def fused_forward(x: Tensor, w12: Tensor, b12: Tensor | None, projections: Tensor | None) -> Tensor:
    """The hidden values, whose width is a multiple of 8. Fills `projections` if given."""
    (rows, width), units = x.shape, len(w12) // 2
    hidden = x.new_empty(rows, units)
    if rows == 0:
        return hidden
    tiling = _forward_tiling(rows, units, x.device)
    saved = (None, None) if projections is None else projections.chunk(2, dim=1)
    launch(
        kernels.fused_forward,
        min(tiling.wave(x.device), tiling.tiles(rows, units)),
        x.device,
        operand(x, tiling.rows, tiling.depth),
        operand(w12, 2, tiling.columns, tiling.depth),
        None if b12 is None else b12.contiguous(),
        *(None if y is None else operand(y, tiling.rows, tiling.columns) for y in (*saved, hidden)),
        *(rows, width, units),
        **tiling.options(),
    )
    return hidden


def _forward_tiling(rows: int, units: int, device: torch.device) -> Tiling:
    """Wide tiles do more in a given time, but narrow ones leave less of the last wave idle."""
    tilings = _plan(device).forward

    def duration(tiling: Tiling) -> float:
        per_processor = ceil_div(tiling.tiles(rows, units), card(device).processors)
        return per_processor * tiling.rows * tiling.columns * tilings[tiling]

    return min(tilings, key=duration)


def pointwise_forward(projections: Tensor) -> Tensor:
    """The hidden values."""
    rows, units = len(projections), projections.shape[1] // 2
    hidden = projections.new_empty(rows, units)
    programs, options = _pointwise(_POINTWISE_FORWARD, rows, units)
    launch(
        kernels.pointwise_forward, programs, hidden.device, projections, hidden, rows, units, **options
    )
    return hidden


def backward(
    grad_y: Tensor, w3: Tensor, projections: Tensor, fuse: bool, recompute: bool, sum_rows: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The projections' gradient; the hidden values to `recompute`; the biases' to `sum_rows`."""
    run = _fused_backward if fuse and len(grad_y) else _pointwise_backward
    io = run(grad_y, w3, projections.contiguous(), recompute, sum_rows)
    if io.sums is None:
        return io.grad_projections, io.hidden, None
    grad_biases = grad_y.new_empty(io.sums.shape[1])
    sum_parts(io.sums, grad_biases)
    return io.grad_projections, io.hidden, grad_biases


def _fused_backward(
    grad_y: Tensor, w3: Tensor, projections: Tensor, recompute: bool, sum_rows: bool
) -> Epilogue:
    rows, (features, units), plan = len(grad_y), w3.shape, _plan(w3.device)
    tiling = plan.backward
    hidden = grad_y.new_empty(rows, units) if recompute else None
    sums = _empty_sums(grad_y, projections, tiling.rows) if sum_rows else None
    io = Epilogue(projections, torch.empty_like(projections), hidden, sums)
    launch(
        kernels.fused_backward,
        tiling.tiles(rows, units),
        w3.device,
        operand(grad_y, tiling.rows, tiling.depth),
        operand(w3, tiling.depth, tiling.columns),
        *(io, rows, units, features),
        ALIGNED=ALIGNMENT,
        SLICE=plan.slice,
        **tiling.options(),
    )
    return io


def _pointwise_backward(
    grad_y: Tensor, w3: Tensor, projections: Tensor, recompute: bool, sum_rows: bool
) -> Epilogue:
    rows, (features, units) = len(grad_y), w3.shape
    grad_y = aligned(grad_y) if sum_rows else grad_y
    grad_hidden = grad_y @ w3
    hidden = grad_hidden if recompute else None  # Each tile is read before it is overwritten.
    sums = _empty_sums(grad_y, projections, _POINTWISE_BACKWARD.rows) if sum_rows else None
    io = Epilogue(projections, torch.empty_like(projections), hidden, sums)
    programs, options = _pointwise(_POINTWISE_BACKWARD, rows, units)
    sizes = rows, units, features, grad_y.stride(0)
    launch(kernels.pointwise_backward, programs, w3.device, grad_y, grad_hidden, io, *sizes, **options)
    return io


def _plan(device: torch.device) -> Plan:
    return _HOPPER if card(device).roomy else _SMALLER_CARDS


def _pointwise(tile: Pointwise, rows: int, units: int) -> tuple[int, dict[str, Any]]:
    """How many programs a pointwise kernel takes, and its options."""
    programs = ceil_div(rows, tile.rows) * ceil_div(units, tile.columns)
    options = {"BM": tile.rows, "BN": tile.columns, "num_warps": tile.warps}
    return programs, options | {"ALIGNED": math.gcd(units, ALIGNMENT)}


def _empty_sums(grad_y: Tensor, projections: Tensor, rows_per_tile: int) -> Tensor:
    shape = ceil_div(len(grad_y), rows_per_tile), projections.shape[1] + grad_y.shape[1]
    return grad_y.new_empty(shape, dtype=torch.float32)
