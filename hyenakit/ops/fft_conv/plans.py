"""How each length is factored and launched."""

from typing import NamedTuple

from hyenakit.ops.launch import Card, Tuning

MAX_LENGTH = 2**22
_SMALLEST = 256


class Tile(NamedTuple):
    """A transform that fits on chip, with a tuning for each of its kernels."""

    n1: int
    n2: int
    forward: Tuning
    input_grad: Tuning
    filter_grad: Tuning | None  # None where the registers hold both gradients in one kernel.
    half_sums: bool = False


class Plan(NamedTuple):
    """Rows are split by each of `radices` in turn, `span` columns at a time, down to a tile."""

    tile: Tile
    radices: tuple[int, ...] = ()
    span: int = 0
    outer: Tuning = Tuning(4, 1)
    outer_steps: int = 1


_INNER = Tile(32, 32, Tuning(2, 2), Tuning(2, 2), None)
_SMALL_INNER = Tile(32, 16, Tuning(1, 2), Tuning(1, 2), None)

_HOPPER = {
    2**8: Plan(Tile(16, 16, Tuning(1, 3), Tuning(1, 3), None)),
    2**9: Plan(Tile(32, 16, Tuning(1, 3), Tuning(1, 3), None)),
    2**10: Plan(Tile(32, 32, Tuning(2, 3), Tuning(2, 2), None)),
    2**11: Plan(Tile(64, 32, Tuning(4, 3), Tuning(4, 2), None)),
    2**12: Plan(Tile(64, 64, Tuning(4, 2), Tuning(4, 2), Tuning(4, 2))),
    2**13: Plan(Tile(128, 64, Tuning(8, 2), Tuning(8, 2), Tuning(8, 2))),
    2**14: Plan(_INNER, (16,), 256),
    2**15: Plan(_INNER, (32,), 128),
    2**16: Plan(_INNER, (64,), 64),
    2**17: Plan(_INNER, (128,), 64, Tuning(8, 2), 16),
    2**18: Plan(_INNER, (16, 16), 256),
    2**19: Plan(_INNER, (32, 16), 128),
    2**20: Plan(_INNER, (32, 32), 128),
    2**21: Plan(_INNER, (64, 32), 64),
    2**22: Plan(_INNER, (64, 64), 64),
}

_SMALLER_CARDS = _HOPPER | {
    2**12: Plan(Tile(64, 64, Tuning(8, 1), Tuning(8, 1), Tuning(8, 1))),
    2**13: Plan(_SMALL_INNER, (16,), 256),
    2**17: Plan(_SMALL_INNER, (16, 16), 256),
}


def transform_size(length: int) -> int:
    size = _SMALLEST
    while size < length:
        size *= 2
    return size


def plan_for(length: int, card: Card) -> Plan:
    return (_HOPPER if card.roomy else _SMALLER_CARDS)[transform_size(length)]
