"""The Triton backend of `projection`. Products without a bias are left to cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.device.gemm.operands import empty_aligned, operand
from hyenakit.ops.device.gemm.tiling import Tiling
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.launch import launch

_HOPPER = Tiling(128, 256, 64, warps=8, stages=3)
_SMALLER_CARDS = Tiling(128, 128, 32, warps=8, stages=3)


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


@torch.library.custom_op("hyenakit::biased_product", mutates_args=())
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
