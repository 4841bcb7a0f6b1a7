"""The kernels of `fft_conv`. `transform` has their maths, and `ports` what is fused into them.

A row that fits on chip is one (N1, N2) tile. One program holds a channel's spectrum in registers
and loops over samples, so each tensor crosses the memory bus once. Memory bounds this up to 2048
positions, and tensor cores from 4096.

A longer row takes three passes, each bound by memory. `outer_pass` splits it into residues,
the same kernels convolve those on chip, and it merges them. The longest rows are split twice.

Packed documents take a launch for each size of transform. How many have that size is known only
on the device, as the `run` of their table, so grids are for the most there can be.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.fft_conv.ports import Port  # Quoted below: Triton evaluates annotations.
from hyenakit.ops.fft_conv.transform import (
    Tables,
    halved,
    inverse,
    load_factors,
    load_tile,
    normalised,
    planes,
    recombined,
    reduced,
    times,
    times_conjugate,
    transform,
)

# A filter's spectrum peaks this much higher than other tiles, to keep products of the two well
# clear of float16's subnormals. At 8192 positions they stay below 2**15.
_HEADROOM = tl.constexpr(64.0)


class Spectra(NamedTuple):
    data: Tensor  # (channels, residues, 2, N1, N2), float16
    scales: Tensor  # (channels, residues), float32


@triton.jit
def _assignment(channels: int, residues: int) -> tl.tuple:
    """This program's channel, residue and part of the batch. Neighbours share their tables."""
    program = tl.program_id(0)
    return program % channels, program // channels % residues, program // channels // residues


@triton.jit
def _samples(run: tl.tensor | None, batch: int, steps: int, part: int) -> tl.tuple:
    """Where a part of the batch starts and ends."""
    if run is not None:
        parts, batch = tl.cdiv(batch, steps), tl.load(run + 1).to(tl.int32)
        steps = tl.cdiv(batch, parts)
    return part * steps, tl.minimum((part + 1) * steps, batch)


@triton.jit
def _idle(run: tl.tensor, index: int) -> tl.tensor:
    """Whether a sample or a part of the batch lies past the last document."""
    return index >= tl.load(run + 1)


@triton.jit
def _tile(sample: int, channel: int, residue: int, N1: tl.constexpr, N2: tl.constexpr) -> tl.tuple:
    return sample, channel, residue, tl.arange(0, N1)[:, None] * N2, tl.arange(0, N2)[None, :]


@triton.jit(do_not_specialize=["channels"])
def transform_filter(
    k: "Port",
    spectra: Spectra,
    tables: Tables,
    run: tl.tensor | None,
    channels: int,
    residues: int,
    gain: float,
    N1: tl.constexpr,
    N2: tl.constexpr,
) -> None:
    channel, residue, _ = _assignment(channels, residues)
    if run is not None and _idle(run, 0):
        return
    z, scale = k.move(k, _tile(0, channel, residue, N1, N2))
    spectrum, peak = normalised(transform(z, load_factors(tables, residue, N1, N2), tl.float32))
    index = channel * residues + residue
    real, imaginary = planes(spectra.data, index, N1, N2)
    tl.store(real, spectrum[0] * _HEADROOM)
    tl.store(imaginary, spectrum[1] * _HEADROOM)
    tl.store(spectra.scales + index, scale * peak * (gain / _HEADROOM))


@triton.jit(do_not_specialize=["channels", "batch", "steps"])
def fft_forward(
    x: "Port",
    y: "Port",
    spectra: Spectra,
    tables: Tables,
    run: tl.tensor | None,
    channels: int,
    residues: int,
    batch: int,
    steps: int,
    N1: tl.constexpr,
    N2: tl.constexpr,
    SUMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    channel, residue, part = _assignment(channels, residues)
    if run is not None and _idle(run, part):
        return
    first, last = _samples(run, batch, steps, part)
    factors = load_factors(tables, residue, N1, N2)
    k = load_tile(spectra.data, channel * residues + residue, N1, N2)
    k_scale = tl.load(spectra.scales + channel * residues + residue)
    for sample in tl.range(first, last, num_stages=STAGES):
        tile = _tile(sample, channel, residue, N1, N2)
        z, scale = x.move(x, tile)
        z = inverse(times(halved(transform(z, factors, SUMS)), k), factors, SUMS)
        y.move(y, tile, z, scale * k_scale)


@triton.jit(do_not_specialize=["channels", "batch", "steps"])
def fft_backward(
    grad_y: "Port",
    x: "Port",
    grad_x: "Port",
    grad_k: "Port",
    spectra: Spectra,
    tables: Tables,
    run: tl.tensor | None,
    channels: int,
    residues: int,
    batch: int,
    steps: int,
    gain: float,
    N1: tl.constexpr,
    N2: tl.constexpr,
    SUMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The filter's gradient, if its port is open, is summed as a spectrum, and inverted once."""
    channel, residue, part = _assignment(channels, residues)
    if run is not None and _idle(run, part):
        return
    first, last = _samples(run, batch, steps, part)
    factors = load_factors(tables, residue, N1, N2)
    k = load_tile(spectra.data, channel * residues + residue, N1, N2)
    k_scale = tl.load(spectra.scales + channel * residues + residue)
    real, imaginary = tl.zeros((N1, N2), tl.float32), tl.zeros((N1, N2), tl.float32)
    for sample in tl.range(first, last, num_stages=STAGES):
        tile = _tile(sample, channel, residue, N1, N2)
        grad, grad_scale = grad_y.move(grad_y, tile)
        grad = halved(transform(grad, factors, SUMS))
        if grad_k.move is not None:
            z, scale = x.move(x, tile)
            product = times_conjugate(grad, halved(transform(z, factors, SUMS)))
            real += product[0].to(tl.float32) * (grad_scale * scale)
            imaginary += product[1].to(tl.float32) * (grad_scale * scale)
        back = inverse(times_conjugate(grad, k), factors, SUMS)
        grad_x.move(grad_x, tile, back, grad_scale * k_scale)
    if grad_k.move is not None:
        total, peak = normalised((real, imaginary))
        taps = inverse(total, factors, SUMS)
        grad_k.move(grad_k, _tile(part, channel, residue, N1, N2), taps, peak * gain)


@triton.jit(do_not_specialize=["channels", "steps"])
def outer_pass(
    source: "Port",
    target: "Port",
    left: tl.tensor,
    run: tl.tensor | None,
    channels: int,
    parents: int,
    size: int,
    steps: int,
    MERGE: tl.constexpr,
    RADIX: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Split each of a row's `parents` into RADIX residues of `size` positions, or merge them."""
    parts = size // (steps * SPAN)
    part, rest = tl.program_id(0) % parts, tl.program_id(0) // parts
    parent, row = rest % parents, rest // parents
    sample, channel = row // channels, row % channels
    if run is not None and _idle(run, sample):
        return
    factor = load_tile(left, parent, RADIX, RADIX)
    digits, columns = tl.arange(0, RADIX)[:, None], tl.arange(0, SPAN)[None, :]
    for step in tl.range(part * steps, (part + 1) * steps, num_stages=STAGES):
        whole = sample, channel, parent, digits * size + step * SPAN, columns
        children = sample, channel, parent + parents * digits, step * SPAN, columns
        if MERGE:
            z, scale = source.move(source, children)
            target.move(target, whole, recombined(factor, z, tl.float32), scale)
        else:
            z, scale = source.move(source, whole)
            target.move(target, children, reduced(factor, z, tl.float32), scale)
