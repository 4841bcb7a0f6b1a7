"""How a product's output is cut into tiles, and how the tiles are dealt out to programs."""

from typing import Any, NamedTuple

import torch

from hyenakit.ops.runtime.cards import card, ceil_div

_REGISTERS_PER_LANE = 65536 // 32  # A processor's warps share them.


class Tiling(NamedTuple):
    """Tiles of (rows, columns) whose loop takes `depth` terms a step, `stages` steps in flight.

    `residents` programs share a processor, so that one's epilogue overlaps another's loop.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    residents: int = 1

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def wave(self, device: torch.device) -> int:
        """How many programs run at once."""
        return card(device).processors * self.residents

    def options(self) -> dict[str, Any]:
        registers = _REGISTERS_PER_LANE // (self.warps * self.residents) // 8 * 8
        return {
            "BM": self.rows,
            "BN": self.columns,
            "BK": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": registers if registers < 256 else None,
        }


def tuned_for(device: torch.device) -> bool:
    """Whether `device` is a Hopper card, the only kind where these products rival cuBLAS."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major == 9
