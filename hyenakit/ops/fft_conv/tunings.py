"""How each length is factored and launched."""

import math
from typing import NamedTuple

import torch

from hyenakit.ops.runtime.cards import Card, Tuning

MAX_LENGTH = 2**22
SMALLEST = 256
SIZES = (MAX_LENGTH // SMALLEST).bit_length()  # Of transforms, which double.


class Tile(NamedTuple):
    """A transform that fits on chip, and the tunings of its kernels."""

    n1: int
    n2: int
    forward: Tuning
    backward: Tuning
    # For bfloat16, whose own rounding is coarser, products are summed in float16. That saves
    # registers, but holds up Hopper's widest products, so some forward kernels go without.
    half_forward: bool = True


class Factoring(NamedTuple):
    """Rows are split by each of `radices` in turn, `span` columns at a time, down to a tile."""

    tile: Tile
    radices: tuple[int, ...] = ()
    span: int = 0
    outer: Tuning = Tuning(4, 1)
    outer_steps: int = 1


_256 = Tile(16, 16, Tuning(1, 3), Tuning(1, 3))
_512 = Tile(32, 16, Tuning(1, 3), Tuning(1, 3))
_1024 = Tile(32, 32, Tuning(2, 3), Tuning(2, 3))

_HOPPER = {
    2**8: Factoring(_256),
    2**9: Factoring(_512),
    2**10: Factoring(_1024),
    2**11: Factoring(Tile(64, 32, Tuning(4, 3), Tuning(4, 3), False)),
    2**12: Factoring(Tile(64, 64, Tuning(4, 3, False), Tuning(4, 2, False), False)),
    2**13: Factoring(Tile(128, 64, Tuning(8, 3, False), Tuning(8, 2), False)),
    2**14: Factoring(_512, (32,), 128),
    2**15: Factoring(_512, (64,), 64, Tuning(4, 2), 4),
    2**16: Factoring(_1024, (64,), 64, Tuning(4, 2), 4),
    2**17: Factoring(_1024, (128,), 64, Tuning(8, 2), 16),
    2**18: Factoring(_512, (32, 16), 128),
    2**19: Factoring(_512, (32, 32), 128),
    2**20: Factoring(_1024, (32, 32), 128),
    2**21: Factoring(_1024, (64, 32), 64),
    2**22: Factoring(_1024, (64, 64), 64),
}

_SMALLER_CARDS = _HOPPER | {
    2**11: Factoring(Tile(64, 32, Tuning(4, 2), Tuning(4, 2))),
    2**12: Factoring(Tile(64, 64, Tuning(4, 1), Tuning(4, 1))),
    2**13: Factoring(_512, (16,), 128, Tuning(2, 1)),
    2**17: Factoring(_512, (16, 16), 128, Tuning(2, 1)),
}

# The backward pass over 4096 positions on chip would take 640 columns of tensor memory.
_WITH_TENSOR_MEMORY = _SMALLER_CARDS | {2**12: Factoring(_256, (16,), 128, Tuning(2, 1))}


def transform_size(length: int) -> int:
    size = SMALLEST
    while size < length:
        size *= 2
    return size


def factoring_for(length: int, card: Card) -> Factoring:
    if card.large_tiles:
        return _HOPPER[transform_size(length)]
    return (_WITH_TENSOR_MEMORY if card.tensor_memory else _SMALLER_CARDS)[transform_size(length)]


def spectrum_sizes(length: int, card: Card) -> tuple[int, int]:
    """The transform's size and its number of residues.

    For a symbolic length each is a sum of steps: comparisons would cost a graph for each factoring.
    """
    if isinstance(length, int):
        return transform_size(length), math.prod(factoring_for(length, card).radices)
    size, residues, shorter = SMALLEST, 1, SMALLEST
    while shorter < MAX_LENGTH:
        step = torch.sym_min(1, torch.sym_max(length - 1, 0) // shorter)
        before, after = (math.prod(factoring_for(n, card).radices) for n in (shorter, 2 * shorter))
        size, residues = size + step * shorter, residues + step * (after - before)
        shorter *= 2
    return size, residues
