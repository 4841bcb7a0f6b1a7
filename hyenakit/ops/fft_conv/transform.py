"""A Fourier transform of one tile, as matrix products on tensor cores.

Polynomials of N = N1 * N2 coefficients are multiplied modulo z**N - i. What wraps around comes
back imaginary, so the real part is the causal convolution and nothing is padded with zeros.
Laid out as an (N1, N2) tile, a polynomial is evaluated at the N roots of that modulus by

    spectrum = ((left @ tile) * twiddle) @ right.

All three factors are unitary and in float16. A complex tile is a tuple (real, imaginary), and a
real one a tuple of one. Tiles come in scaled to a peak below 2, so by their norm no value that
follows can overflow.

A longer polynomial is first reduced by `residues` smaller moduli, residue m by
z**N - exp(2 pi i (1/4 - m) / residues). Each has its own `left` and `twiddle`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.device.arithmetic import cos_sin, power_of_two_below, rounded
from hyenakit.ops.runtime.launch import launch


class Tables(NamedTuple):
    """The factors of the transform, each with a real and an imaginary plane."""

    left: Tensor  # (residues, 2, N1, N1)
    twiddle: Tensor  # (residues, 2, N1, N2)
    right: Tensor  # (2, N2, N2)


def make_tables(residues: int, n1: int, n2: int, device: torch.device) -> Tables:
    """Built for each call: it takes microseconds, and a cache would break CUDA graphs."""
    shapes = (residues, 2, n1, n1), (residues, 2, n1, n2), (2, n2, n2)
    tables = Tables(*(torch.empty(shape, dtype=torch.float16, device=device) for shape in shapes))
    launch(_tabulate, residues * n1 // 16, device, tables, residues, n1, n2)
    return tables


@triton.jit(do_not_specialize=["residues"])
def _tabulate(tables: Tables, residues: int, N1: tl.constexpr, N2: tl.constexpr) -> None:
    residue, first = tl.program_id(0) // (N1 // 16), tl.program_id(0) % (N1 // 16) * 16
    rows = first + tl.arange(0, 16)[:, None]
    root, period = 1 - 4 * (residue + residues * rows), 4 * residues * N1
    _store_powers(tables.left + residue * 2 * N1 * N1, rows, root, period, N1**-0.5, N1, N1)
    _store_powers(tables.twiddle + residue * 2 * N1 * N2, rows, root, period * N2, 1.0, N1, N2)
    if residue == 0:
        _store_powers(tables.right, rows, -rows, N2, N2**-0.5, N2, N2)


@triton.jit
def _store_powers(
    table: tl.tensor,
    rows: tl.tensor,
    root: tl.tensor,
    period: int,
    size: float,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """table[row, j] = size * exp(2 pi i * root[row] * j / period), reduced in integers."""
    columns = tl.arange(0, WIDTH)[None, :]
    cos, sin = cos_sin(((root * columns) & (period - 1)).to(tl.float32) / period)
    at = table + rows * WIDTH + columns
    tl.store(at, (size * cos).to(tl.float16), mask=rows < HEIGHT)
    tl.store(at + HEIGHT * WIDTH, (size * sin).to(tl.float16), mask=rows < HEIGHT)


@triton.jit
def planes(tiles: tl.tensor, index: int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Pointers to the two planes of tile `index` in an array of complex tiles."""
    at = tiles + tl.cast(index, tl.int64) * (2 * HEIGHT * WIDTH)
    at += tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return at, at + HEIGHT * WIDTH


@triton.jit
def load_tile(tiles: tl.tensor, index: int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    real, imaginary = planes(tiles, index, HEIGHT, WIDTH)
    return tl.load(real), tl.load(imaginary)


@triton.jit
def load_factors(tables: Tables, residue: int, N1: tl.constexpr, N2: tl.constexpr) -> tl.tuple:
    return (
        load_tile(tables.left, residue, N1, N1),
        load_tile(tables.twiddle, residue, N1, N2),
        load_tile(tables.right, 0, N2, N2),
    )


@triton.jit
def normalised(z: tl.tuple) -> tl.tuple:
    """Split a tile into a float16 one that peaks in [1, 2), and its scale."""
    if len(z) == 1:
        scale = power_of_two_below(tl.max(tl.abs(z[0])).to(tl.float32))
        return (rounded(z[0] * (1 / scale), tl.float16),), scale
    else:
        scale = power_of_two_below(tl.max(tl.maximum(tl.abs(z[0]), tl.abs(z[1]))).to(tl.float32))
        return halved((z[0] * (1 / scale), z[1] * (1 / scale))), scale


@triton.jit
def halved(z: tl.tuple) -> tl.tuple:
    return rounded(z[0], tl.float16), rounded(z[1], tl.float16)


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def times_conjugate(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] + a[1] * b[1], a[1] * b[0] - a[0] * b[1]


@triton.jit
def _sum_of_products(a: tl.tuple, b: tl.tuple, SUMS: tl.constexpr) -> tl.tensor:
    """a[0] @ b[0] + a[1] @ b[1]."""
    return tl.dot(a[1], b[1], tl.dot(a[0], b[0], out_dtype=SUMS), out_dtype=SUMS)


@triton.jit
def reduced(left: tl.tuple, z: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """left @ z."""
    if len(z) == 1:
        return tl.dot(left[0], z[0], out_dtype=SUMS), tl.dot(left[1], z[0], out_dtype=SUMS)
    else:
        real = tl.dot(left[0], z[0], -tl.dot(left[1], z[1], out_dtype=SUMS), out_dtype=SUMS)
        return real, _sum_of_products(left, (z[1], z[0]), SUMS)


@triton.jit
def recombined(left: tl.tuple, z: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """The inverse of `reduced`. An imaginary part that goes unused is compiled out."""
    imaginary = tl.dot(left[0].T, z[1], -tl.dot(left[1].T, z[0], out_dtype=SUMS), out_dtype=SUMS)
    return _sum_of_products((left[0].T, left[1].T), z, SUMS), imaginary


@triton.jit
def transform(z: tl.tuple, factors: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """The spectrum of a float16 tile, with products summed in the dtype SUMS."""
    left, twiddle, right = factors
    real, imaginary = times(halved(reduced(left, z, SUMS)), twiddle)
    return (
        _sum_of_products((real, -imaginary), right, SUMS),
        _sum_of_products((imaginary, real), right, SUMS),
    )


@triton.jit
def inverse(spectrum: tl.tuple, factors: tl.tuple, SUMS: tl.constexpr) -> tl.tuple:
    """The tile of a float16 spectrum."""
    left, twiddle, right = factors
    real, imaginary = spectrum
    z = _sum_of_products(spectrum, right, SUMS), _sum_of_products((imaginary, -real), right, SUMS)
    return recombined(left, times_conjugate(halved(z), twiddle), SUMS)
