"""Elementwise device functions that kernels share."""

import math

import triton
import triton.language as tl

from hyenakit.ops.runtime.triton_support import INTERPRETING

TURN = tl.constexpr(2 * math.pi)
_INTERPRETING = tl.constexpr(INTERPRETING)  # The interpreter runs no assembly.


@triton.jit
def power_of_two_below(peak: tl.tensor) -> tl.tensor:
    """A scale that brings a float32 `peak` into [1, 2) without rounding anything."""
    bits = tl.minimum(tl.maximum(peak, 2.0**-100), 2.0**126).to(tl.int32, bitcast=True)
    return (bits & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype)`, two values an instruction.

    On a product from Hopper's tensor cores, Triton 3.6 spends three instructions on each pair.
    """
    if _INTERPRETING or x.dtype != tl.float32 or dtype == tl.float32:
        return x.to(dtype)
    elif dtype == tl.float16:
        return tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], dtype.value, True, 2
        )
    else:
        return tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], dtype.value, True, 2
        )


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """`x`, computed here and once.

    Otherwise the compiler may put it off, holding its operands in registers, or recompute it in
    the layout of each product that uses it, which keeps it from loading ahead.
    """
    if _INTERPRETING:
        return x
    else:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACK)


@triton.jit
def has_bit(bits: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In assembly, or LLVM gathers neighbouring tests into vectors, at four times the cost."""
    bit = tl.full((), 1, tl.int32) << index
    if _INTERPRETING:
        return bits & bit != 0
    else:
        AND: tl.constexpr = "and.b32 $0, $1, $2;"
        return tl.inline_asm_elementwise(AND, "=r,r,r", [bits, bit], tl.int32, True, 1) != 0


@triton.jit
def cos_sin(turns: tl.tensor) -> tl.tuple:
    """Both, to float32's precision, of an angle given in whole turns.

    Whole quarters come off exactly, in the dtype of `turns`, and Taylor's series does the rest.
    `tl.sin` and `tl.cos` reduce radians instead, in ten times the code.
    """
    quarters = tl.floor(4 * turns + 0.5)
    x = (turns - 0.25 * quarters).to(tl.float32) * TURN
    y = x * x
    cos = 1 + y * (-1 / 2 + y * (1 / 24 + y * (-1 / 720 + y * (1 / 40320))))
    sin = x + x * y * (-1 / 6 + y * (1 / 120 + y * (-1 / 5040 + y * (1 / 362880))))
    quadrant = quarters.to(tl.int32)
    cos, sin = tl.where((quadrant & 1) == 0, cos, -sin), tl.where((quadrant & 1) == 0, sin, cos)
    return tl.where((quadrant & 2) == 0, cos, -cos), tl.where((quadrant & 2) == 0, sin, -sin)
