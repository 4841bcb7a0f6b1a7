"""The tiles of `fir_conv`, by the length of its filter."""

from typing import NamedTuple

from hyenakit.ops.runtime.cards import Card, Tuning
from hyenakit.ops.runtime.convolution import CHUNK

MAX_TAPS = 256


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


def blocks_for(taps: int) -> int:
    return 1 if taps <= CHUNK else 2 if taps <= 2 * CHUNK else 4


def tile_for(blocks: int, card: Card, backward: bool) -> Tile:
    return (_HOPPER if card.large_tiles else _SMALLER_CARDS)[blocks][backward]
