"""The tiles of attention's kernels, from static tables, and where SDPA is the faster choice."""

from functools import partial
from typing import Any, NamedTuple, TypeVar

from hyenakit.ops.runtime.cards import Card, ceil_div

MAX_WIDTH = 256
ROW_ALIGNMENT = 16  # Walks start on a multiple of this, so that a bias and statistics load wide.
SHORT = 256

_NARROWEST_PART = 16  # What tensor cores take.
_MOST_DECODED = 128
_FEWEST_KEYS_A_SHARE = 256
_PROGRAMS_PER_PROCESSOR = 4

Entry = TypeVar("Entry")


class Tile(NamedTuple):
    """A program holds `rows` queries or keys, and walks along the other kind `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int
    tma: bool = False  # Whether Hopper's copy engine loads each step.
    registers: int | None = None  # A cap, where it lets one more program share a processor.

    def options(self) -> dict[str, Any]:
        tuning = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return {"ROWS": self.rows, "STEP": self.step, **tuning}


class Tiles(NamedTuple):
    forward: Tile
    by_queries: Tile
    by_keys: Tile


_tma = partial(Tile, tma=True)

# Each table is keyed by the widest head that a row serves.
_HOPPER = {
    32: Tiles(_tma(64, 64, 4, 3), _tma(64, 64, 4, 3), _tma(128, 64, 4, 3)),
    48: Tiles(_tma(128, 64, 4, 3), _tma(128, 64, 4, 3), _tma(64, 64, 4, 3)),
    64: Tiles(Tile(64, 64, 4, 3), _tma(64, 64, 4, 2), _tma(64, 32, 4, 3)),
    96: Tiles(Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), _tma(64, 64, 4, 2)),
    128: Tiles(_tma(64, 64, 4, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
    256: Tiles(_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), Tile(32, 32, 4, 2)),
}
# A short walk wastes less on small tiles, and more programs then hide each other's first loads.
_HOPPER_SHORT = {
    32: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), _tma(64, 32, 4, 3)),
    64: Tiles(_tma(64, 32, 4, 3), _tma(64, 32, 4, 3), _tma(64, 32, 4, 4)),
    96: Tiles(Tile(64, 32, 4, 3), _tma(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    128: Tiles(_tma(64, 32, 4, 3), _tma(64, 32, 4, 3), _tma(64, 32, 4, 4)),
    256: Tiles(_tma(64, 32, 4, 2), _tma(128, 32, 8, 2), Tile(32, 32, 4, 2)),
}
# Backward in one pass: the first tile whose rows hold the whole sequence, if there is one.
_HOPPER_ONE_PASS: dict[int, tuple[Tile, ...]] = {
    32: (_tma(128, 64, 4, 3),),
    64: (_tma(128, 64, 8, 2, registers=128), _tma(256, 64, 8, 3)),
    128: (_tma(128, 64, 8, 3),),
    256: (),
}
_LONGEST_CAUSAL_PASS = 128  # One pass skips no hidden block, so beyond this two are faster.
# These fit in 99 KB beside a float32 bias. Hopper takes them too for a bias or dropout, whose
# registers its larger tiles cannot spare.
_COMPACT = {
    64: Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2)),
    128: Tiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(64, 16, 4, 2)),
    256: Tiles(Tile(64, 16, 4, 2), Tile(32, 16, 4, 2), Tile(32, 16, 4, 2)),
}
_BY_BIAS = {128: Tile(64, 32, 4, 1), 256: Tile(32, 32, 4, 1)}
# For at most 16 rows, and for more.
_DECODING = {
    128: (Tile(16, 64, 4, 3), Tile(64, 32, 4, 3)),
    256: (Tile(16, 32, 4, 3), Tile(32, 32, 4, 2)),
}

# On Hopper, the most keys at which these kernels train faster than SDPA's: plain, and causal.
_LONGEST_WINS = {32: None, 64: (512, 1024), 80: (256, 512), 128: (128, 512), 256: (0, 0)}


class Problem(NamedTuple):
    """What the choice of tiles depends on."""

    card: Card
    queries: int
    keys: int
    group: int  # Query heads to a key head.
    width: int  # The wider of head_dim and value_dim.
    causal: bool
    plain: bool  # No bias and no dropout.
    local: bool  # Documents or a short window.


def part_width(width: int, part: int) -> int:
    """The columns of the first or second part of a tile, which may have no second: 0."""
    whole = max(1 << (width - 1).bit_length(), _NARROWEST_PART)
    rest = max(1 << (width - whole // 2 - 1).bit_length(), _NARROWEST_PART)
    return (whole // 2, rest)[part] if rest < whole // 2 else (whole, 0)[part]


def choose(problem: Problem) -> Tiles:
    if not (problem.card.large_tiles and problem.plain):
        return _look_up(_COMPACT, problem.width)
    short = problem.local or min(problem.queries, problem.keys) <= SHORT
    return _look_up(_HOPPER_SHORT if short else _HOPPER, problem.width)


def one_pass(problem: Problem) -> Tile | None:
    """The tile with which `by_queries` gives all three gradients, if there is one."""
    if not (problem.card.large_tiles and problem.plain and problem.group == 1 and problem.queries):
        return None
    tiles, length = _look_up(_HOPPER_ONE_PASS, problem.width), max(problem.queries, problem.keys)
    if problem.causal and length > _LONGEST_CAUSAL_PASS:
        return None
    return next((tile for tile in tiles if length <= tile.rows), None)


def by_bias(problem: Problem) -> Tile:
    return _look_up(_BY_BIAS, problem.width)


def decoding(problem: Problem) -> Tile | None:
    """The tile that shares out the keys, if they far outnumber the queries."""
    queries, keys = problem.queries, problem.keys
    if queries > _MOST_DECODED or keys < max(16 * queries, _FEWEST_KEYS_A_SHARE):
        return None
    few, many = _look_up(_DECODING, problem.width)
    return few if queries * problem.group <= few.rows else many


def key_shares(problem: Problem, programs: int) -> int:
    return shares(problem.card, programs, most=problem.keys // _FEWEST_KEYS_A_SHARE)


def shares(card: Card, programs: int, most: int) -> int:
    """Into how many shares to cut the work of each of `programs`, to fill the card."""
    return max(1, min(ceil_div(card.processors * _PROGRAMS_PER_PROCESSOR, max(programs, 1)), most))


def beats_fused_sdpa(keys: int, width: int, causal: bool) -> bool:
    longest = _look_up(_LONGEST_WINS, width)
    return longest is None or keys <= longest[1 if causal else 0]


def _look_up(table: dict[int, Entry], width: int) -> Entry:
    for widest, entry in table.items():
        if width <= widest:
            return entry
    raise ValueError(f"width must be at most {MAX_WIDTH}, got {width}")
