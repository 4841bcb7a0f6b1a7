"""How kernels read, multiply and write rows of a (batch, length, heads, width) tensor.

Triton's shapes are powers of two, so a tile is a tuple of one or two parts side by side: a width
of 40 is held as 32 + 16 columns, 80 as 64 + 16 and 88 as 64 + 32. Spare columns are zero.

A `place` is a tuple (sample, head, start, end): the rows from `start` on, of which those from `end`
on read as zero and are never written.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hyenakit.ops.attention import tunings
from hyenakit.ops.device.arithmetic import rounded

_part_width = triton.constexpr_function(tunings.part_width)


class Heads(NamedTuple):
    """A tensor whose rows are adjacent values that start on 16 bytes."""

    data: tl.tensor
    sample_stride: int
    row_stride: int
    head_stride: int


@triton.jit
def own_place(
    heads: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, LAST_FIRST: tl.constexpr = False
) -> tl.tuple:
    """This program's block of rows. Those of one head run together, and share its data in L2.

    Under a causal mask the last queries and the first keys have the most work, so they should
    start first. Opposite orders also let a kernel begin with what the one before it left in L2.
    """
    program, blocks = tl.program_id(0), tl.cdiv(length, ROWS)
    if LAST_FIRST:
        program = tl.num_programs(0) - 1 - program
    lane, block = program // blocks, program % blocks
    return lane // heads, lane % heads, block * ROWS, length


@triton.jit
def row_address(x: Heads, sample: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    # Triton knows only of multiples of 16. Rounding shows it those of 8, for 16-byte loads.
    address = x.data + tl.cast(sample, tl.int64) * (x.sample_stride // 8 * 8)
    address += tl.cast(head, tl.int64) * (x.head_stride // 8 * 8)
    return address + tl.cast(row, tl.int64) * (x.row_stride // 8 * 8)


@triton.jit
def _rows(x: Heads, place: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """A column of addresses, and which of them are inside the tensor."""
    sample, head, start, end = place
    rows = tl.arange(0, ROWS)[:, None]
    offsets = rows.to(tl.int64) * (x.row_stride // 8 * 8)
    return row_address(x, sample, head, start) + offsets, rows < end - start


@triton.jit
def _cells(rows: tl.tuple, WIDTH: tl.constexpr, PART: tl.constexpr) -> tl.tuple:
    columns = PART * _part_width(WIDTH, 0) + tl.arange(0, _part_width(WIDTH, PART))[None, :]
    return rows[0] + columns, rows[1] & (columns < WIDTH)


@triton.jit
def _load_part(rows: tl.tuple, WIDTH: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    addresses, inside = _cells(rows, WIDTH, PART)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def gather(rows: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """Load any rows, given as a column of addresses and a column that masks them."""
    first = _load_part(rows, WIDTH, 0)
    return (first, _load_part(rows, WIDTH, 1)) if _part_width(WIDTH, 1) > 0 else (first,)


@triton.jit
def scatter(rows: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    for n in tl.static_range(len(tile)):
        addresses, inside = _cells(rows, WIDTH, n)
        tl.store(addresses, rounded(tile[n], addresses.dtype.element_ty), mask=inside)


@triton.jit
def load(x: Heads, place: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return gather(_rows(x, place, ROWS), WIDTH)


@triton.jit
def stream(
    x: Heads,
    descriptor: tl.tensor_descriptor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """`load`, with the first part left to Hopper's copy engine (TMA) if there is a descriptor."""
    if descriptor is None:
        tile = load(x, place, ROWS, WIDTH)
    else:
        block = descriptor.load([place[0], place[1], place[2], 0])
        tile = (block.reshape(ROWS, _part_width(WIDTH, 0)),)
        if _part_width(WIDTH, 1) > 0:
            tile += (_load_part(_rows(x, place, ROWS), WIDTH, 1),)
    return tile


@triton.jit
def store(x: Heads, place: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr) -> None:
    scatter(_rows(x, place, tile[0].shape[0]), tile, WIDTH)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    SECOND: tl.constexpr = _part_width(WIDTH, 1)
    first = tl.zeros((ROWS, _part_width(WIDTH, 0)), tl.float32)
    return (first, tl.zeros((ROWS, SECOND), tl.float32)) if SECOND > 0 else (first,)


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in tile]


@triton.jit
def masked(tile: tl.tuple, keep: tl.tensor) -> tl.tuple:
    return [tl.where(keep, part, 0.0) for part in tile]


@triton.jit
def pair_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a @ b.T"""
    products = tl.dot(a[0], b[0].T)
    if len(a) > 1:
        products = tl.dot(a[1], b[1].T, products)
    return products


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The diagonal of a @ b.T."""
    products = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) > 1:
        products += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return products


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """total + weights @ tile"""
    first = tl.dot(weights, tile[0], total[0])
    return (first, tl.dot(weights, tile[1], total[1])) if len(tile) > 1 else (first,)
