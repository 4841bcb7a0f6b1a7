"""The tiles of `fir_conv`, by the length of its filter, and how its programs share them."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from hyenakit.ops.runtime.cards import Card, Tuning, ceil_div, steps_per_program
from hyenakit.ops.runtime.convolution import CHUNK

MAX_TAPS = 256
_FEWEST_STEPS = 16


class Tile(NamedTuple):
    rows: int
    tuning: Tuning


# Forward and backward tiles, by the chunks that the filter spans.
_HOPPER = {
    1: (Tile(64, Tuning(4, 3)), Tile(64, Tuning(4, 3))),
    2: (Tile(64, Tuning(4, 3)), Tile(32, Tuning(4, 3))),
    4: (Tile(64, Tuning(4, 2)), Tile(32, Tuning(8, 2))),
}
_SMALLER_CARDS = {
    1: (Tile(64, Tuning(4, 2)), Tile(32, Tuning(4, 2))),
    2: (Tile(64, Tuning(4, 2)), Tile(32, Tuning(8, 2))),
    4: (Tile(32, Tuning(8, 2)), Tile(32, Tuning(8, 1))),
}
# Triton 3.6 and 3.7 fail an assertion if the backward loop loads ahead on such a card.
_WITH_TENSOR_MEMORY = _SMALLER_CARDS | {
    1: (Tile(64, Tuning(4, 2)), Tile(32, Tuning(4, 1))),
    2: (Tile(64, Tuning(4, 2)), Tile(32, Tuning(8, 1))),
}
# Misaligned rows load one number at a time, each with an address that takes registers.
_MISALIGNED = Tile(16, Tuning(4, 1))


def blocks_for(taps: int) -> int:
    return 1 if taps <= CHUNK else 2 if taps <= 2 * CHUNK else 4


def tile_for(blocks: int, length: int, card: Card, backward: bool) -> Tile:
    if length % 16 and blocks == 1:
        return _MISALIGNED
    if card.large_tiles:
        return _HOPPER[blocks][backward]
    return (_WITH_TENSOR_MEMORY if card.tensor_memory else _SMALLER_CARDS)[blocks][backward]


def division(shape: Sequence[int], rows: int, device: torch.device) -> tuple[int, int]:
    """The programs that share a channel, and the steps of each.

    Stretches of the best length may just overflow a tile's rows, and leave a program nearly idle.
    Longer ones that fill whole tiles are then less work.
    """
    batch, channels, length = shape
    chunks = ceil_div(length, CHUNK)
    tiles = ceil_div(batch * chunks, rows)
    best_steps = steps_per_program(tiles, channels, _FEWEST_STEPS, device)

    def cut(stretches: int) -> tuple[int, int]:
        steps = ceil_div(chunks, stretches or 1) or 1
        return ceil_div(batch * ceil_div(chunks, steps), rows), steps

    filling = ceil_div(tiles, best_steps) * rows // (batch or 1)
    return min(cut(ceil_div(chunks, best_steps)), cut(filling), key=prod)
