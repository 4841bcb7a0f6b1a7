"""The tiles of `swiglu`'s kernels, for each kind of card."""

from typing import Any, NamedTuple

import torch

from hyenakit.ops.device.gemm.tiling import Tiling
from hyenakit.ops.runtime.cards import card, ceil_div


class Strips(NamedTuple):
    """The rows that the backward epilogue takes a step, and how many steps are in flight."""

    rows: int
    stages: int

    def options(self) -> dict[str, Any]:
        return {"STRIP": self.rows, "STAGES": self.stages}


class Fused(NamedTuple):
    forward: Tiling
    backward: Tiling
    strips: Strips


class Pointwise(NamedTuple):
    rows: int
    columns: int
    warps: int

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def options(self) -> dict[str, Any]:
        return {"BM": self.rows, "BN": self.columns, "num_warps": self.warps}


_HOPPER = Fused(
    forward=Tiling(128, 64, 64, warps=4, stages=3, residents=2),
    backward=Tiling(128, 128, 32, warps=4, stages=4, residents=3),
    strips=Strips(8, stages=6),
)
_SMALLER_CARDS = Fused(
    forward=Tiling(128, 64, 32, warps=8, stages=4),
    backward=Tiling(128, 128, 32, warps=4, stages=3, residents=2),
    strips=Strips(16, stages=4),
)
POINTWISE_FORWARD = Pointwise(8, 256, warps=4)
POINTWISE_BACKWARD = Pointwise(64, 128, warps=4), Strips(8, stages=4)


def fused(device: torch.device) -> Fused:
    return _HOPPER if card(device).large_tiles else _SMALLER_CARDS
