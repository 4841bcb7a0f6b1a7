"""The Triton backend of `padding`, as a PyTorch operator that is its own derivative."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import ceil_div
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator


def refuses(x: Tensor, segments: Any, length: int, dtype: torch.dtype, _: bool) -> str | None:
    return triton_support.refusal(x, dtype)


def slower(*_: Any) -> bool:
    return torch.compiler.is_compiling()  # The compiler fuses the reference into its neighbours.


@operator("padding")
def padding(
    x: Tensor, segments: Tensor | None, length: int, dtype: torch.dtype, clean_gradient: bool
) -> Tensor:
    from hyenakit.ops.padding.kernels import COLUMNS, ROWS, copy_real

    y, (batch, given, features) = _empty_output(x, segments, length, dtype), x.shape
    x = x if x.stride()[1:] == (features, 1) else x.contiguous()
    segments = None if segments is None else segments.contiguous()
    programs = ceil_div(batch * length, ROWS.value) * ceil_div(features, COLUMNS.value)
    sizes = x.stride(0), batch * length, length, min(given, length), features
    launch(copy_real, programs, x.device, x, segments, y, *sizes)
    return y


@padding.register_fake
def _empty_output(x: Tensor, segments: Any, length: int, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], length, x.shape[2], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, segments, length, _, clean_gradient = inputs
    ctx.save_for_backward(segments)
    ctx.length, ctx.dtype = x.shape[1], x.dtype
    ctx.is_a_slice = clean_gradient and length >= x.shape[1] and output.dtype == x.dtype


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_a_slice:
        return grad[:, : ctx.length], None, None, None, None
    return padding(grad, *ctx.saved_tensors, ctx.length, ctx.dtype, False), None, None, None, None


padding.register_autograd(_differentiate, setup_context=_save)
