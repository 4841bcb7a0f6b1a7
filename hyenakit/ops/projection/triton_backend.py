"""The Triton backend of `projection`. Products without a bias are left to cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.device.gemm.operands import aligned, empty_aligned, operand
from hyenakit.ops.device.gemm.tiling import Tiling
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator

_HOPPER = Tiling(128, 256, 64, warps=8, stages=3)
_SMALLER_CARDS = Tiling(128, 128, 32, warps=8, stages=3)
_WIDEST_FUSED = 1536  # Past this, adding up three products costs less than leaving cuBLAS.


def refuses(x: Tensor, *_: Any) -> str | None:
    return triton_support.refusal(x)


def projection(x: Tensor, weight: Tensor, bias: Tensor | None, streams: int) -> tuple[Tensor, ...]:
    return _Projection.apply(x, weight, bias, streams)


class _Projection(torch.autograd.Function):
    """Not an operator's derivative, as an operator's outputs may not share their memory."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, streams: int
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        return (weight @ x.T if bias is None else _biased_product(x, weight, bias)).chunk(streams)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if len(grads) == 3 and all(ctx.needs_input_grad[:2]) and _fuses_backward(x):
            grad_x, grad_weight, grad_bias = _backward(x, weight, list(grads))
            return grad_x, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            weights = weight.chunk(len(grads))
            grad_x = grads[0].T @ weights[0]
            for grad, part in zip(grads[1:], weights[1:], strict=True):
                grad_x.addmm_(grad.T, part)
        if ctx.needs_input_grad[1]:
            grad_weight = torch.cat([grad @ x for grad in grads])
        if ctx.needs_input_grad[2]:
            grad_bias = torch.cat([grad.sum(1) for grad in grads])
        return grad_x, grad_weight, grad_bias, None


@operator("biased_product")
def _biased_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from hyenakit.ops.projection.kernels import biased_product

    out = empty_aligned(x, len(weight), len(x))
    if out.numel() == 0:
        return _empty_product(x, weight, bias)
    tiling = _HOPPER if card(x.device).large_tiles else _SMALLER_CARDS
    (channels, width), tokens = weight.shape, len(x)
    launch(
        biased_product,
        min(tiling.wave(x.device), tiling.tiles(channels, tokens)),
        x.device,
        operand(weight, tiling.rows, tiling.depth),
        operand(x, tiling.columns, tiling.depth),
        bias.contiguous(),
        operand(out, tiling.rows, tiling.columns),
        *(channels, tokens, width),
        **tiling.options(),
    )
    return out.contiguous()  # Padded rows would cost a compiled graph of their own.


@_biased_product.register_fake
def _empty_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(weight.shape[0], x.shape[0])


def _fuses_backward(x: Tensor) -> bool:
    return card(x.device).large_tiles and x.shape[1] <= _WIDEST_FUSED and x.numel() > 0


@operator("projection_backward")
def _backward(x: Tensor, weight: Tensor, grads: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and any bias, from those of three streams."""
    from hyenakit.ops.linear.passes import parameter_grads
    from hyenakit.ops.projection.kernels import input_grad

    (tokens, width), tiling, grads = x.shape, _HOPPER, [aligned(grad) for grad in grads]
    grad_x = empty_aligned(x, tokens, width)
    _, grad_weight, grad_bias = _empty_grads(x, weight, grads)
    launch(
        input_grad,
        min(tiling.wave(x.device), tiling.tiles(tokens, width)),
        x.device,
        *(operand(grad, tiling.depth, tiling.rows) for grad in grads),
        operand(weight, 1, tiling.depth, tiling.columns, parts=3),
        operand(grad_x, tiling.rows, tiling.columns),
        *(len(grads[0]), tokens, width),
        **tiling.options(),
    )
    parameter_grads([grad.T for grad in grads], x, grad_weight, grad_bias)
    return grad_x.contiguous(), grad_weight, grad_bias


@_backward.register_fake
def _empty_grads(x: Tensor, weight: Tensor, grads: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(weight.shape), x.new_empty(weight.shape[0])
