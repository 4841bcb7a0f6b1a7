"""How a call to `modal_conv` is cut into tiles."""

from typing import NamedTuple

from hyenakit.ops.launch import ceil_div

MAX_STATE = 128
STRETCHES = 8
_TILE = 64 * 64


class Tiling(NamedTuple):
    samples: int  # In one tile.
    groups: int  # Of that many samples.
    tiles: int  # Along one group.
    state: int  # Its real numbers, padded.


def tiling(batch: int, length: int, reals: int) -> Tiling:
    """Tiles of one sample or of eight, whichever takes fewer."""
    alone = batch * ceil_div(length, _TILE)
    samples = (
        1
        if alone <= ceil_div(batch, STRETCHES) * ceil_div(length, _TILE // STRETCHES)
        else STRETCHES
    )
    state = MAX_STATE // 2 if reals <= MAX_STATE // 2 else MAX_STATE
    return Tiling(samples, ceil_div(batch, samples), ceil_div(length, _TILE // samples), state)
