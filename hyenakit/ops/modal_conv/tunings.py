"""How a call to `modal_conv` is cut into tiles."""

from typing import NamedTuple

import torch

from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.convolution import CHUNK

MAX_STATE = 128
STRETCHES = 8
ROWS = 64  # Chunks in a tile.
_TILE = ROWS * CHUNK


class Tiling(NamedTuple):
    samples: int  # In one tile.
    groups: int  # Of that many samples.
    tiles: int  # Along one group.
    state: int  # Its real numbers, padded.

    @property
    def steps(self) -> int:
        return self.groups * self.tiles


def tiling(batch: int, length: int, reals: int) -> Tiling:
    """Tiles of one sample or of eight, whichever takes fewer."""
    alone, together = (_tiling(batch, length, reals, samples) for samples in (1, STRETCHES))
    return alone if alone.steps <= together.steps else together


def kept_size(batch: int, length: int, reals: int, packed: bool) -> int:
    """The numbers that training keeps per channel. A comparison would cost a compiled graph."""
    if packed:
        return batch * ceil_div(length, CHUNK) * reals
    alone, together = (_tiling(batch, length, reals, samples) for samples in (1, STRETCHES))
    return torch.sym_min(alone.steps, together.steps) * STRETCHES * alone.state


def padded_state(reals: int) -> int:
    return MAX_STATE // 2 if reals <= MAX_STATE // 2 else MAX_STATE


def _tiling(batch: int, length: int, reals: int, samples: int) -> Tiling:
    state = padded_state(reals)
    return Tiling(samples, ceil_div(batch, samples), ceil_div(length, _TILE // samples), state)
