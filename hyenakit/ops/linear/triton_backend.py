"""The Triton backend of `linear`, as PyTorch operators with their derivative.

One kernel gives the gradients of the weight and the bias. The plain products are left to cuBLAS.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.device.gemm.operands import column_major
from hyenakit.ops.device.gemm.tiling import tuned_for
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.operators import operator, trained
from hyenakit.ops.runtime.rows import count_rows
from hyenakit.ops.runtime.tracing import takes_turned_gradients

# The kernel saves one pass over the output's gradient. That pays for its launches only with many
# rows, and is a smaller share of the whole the wider the input.
_FEWEST_ROWS = 4096
_WIDEST = 3072


def refuses(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if weight.numel() == 0:
        return "needs a weight that is not empty"
    return triton_support.refusal(x)


def slower(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (tuned_for(x.device) and trained(weight) and trained(bias)):
        return True
    return count_rows(x) < _FEWEST_ROWS or x.shape[-1] > _WIDEST


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    takes_turned_gradients()
    y = _forward(x.reshape(-1, x.shape[-1]), weight, bias)
    return y.view(*x.shape[:-1], weight.shape[0])


@operator("linear")
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


@_forward.register_fake
def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@operator("linear_parameter_grads")
def _parameter_grads(grad_y: Tensor, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """The gradients of the weight, column-major if `transposed`, and of the bias."""
    from hyenakit.ops.linear import passes

    grads = _empty_grads(grad_y, x, transposed)
    passes.parameter_grads([grad_y], x, *grads)
    return grads


@_parameter_grads.register_fake
def _empty_grads(grad_y: Tensor, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    features, width = grad_y.shape[1], x.shape[1]
    strides = (1, features) if transposed else (width, 1)
    return x.new_empty_strided((features, width), strides), x.new_empty(features)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Each gradient is laid out like its tensor, which spares whatever reads it a transpose."""
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad
    grad_x = _product_like(x, grad_y, weight) if needs_x else None
    if needs_weight and needs_bias:
        return grad_x, *_parameter_grads(grad_y, x, column_major(weight))
    grad_weight = _product_like(weight, grad_y.T, x) if needs_weight else None
    return grad_x, grad_weight, grad_y.sum(0) if needs_bias else None


def _product_like(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (b.T @ a.T).T if column_major(like) else a @ b


_forward.register_autograd(_differentiate, setup_context=_save)
