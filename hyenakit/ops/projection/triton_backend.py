"""The Triton backend of `projection`. Products without a bias are left to cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops import triton_support
from hyenakit.ops.launch import card, ceil_div, launch

_ALIGNMENT = 8  # Tensor descriptors need rows that start on 16 bytes.
_HOPPER = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3}
_SMALLER_CARDS = {"BM": 128, "BN": 128, "BK": 32, "num_warps": 4, "num_stages": 3}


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
    from triton.tools.tensor_descriptor import TensorDescriptor

    from hyenakit.ops.projection.kernels import biased_product

    out = _empty_product(x, weight, bias)
    if out.numel() == 0:
        return out
    tuning = _HOPPER if card(x.device).roomy else _SMALLER_CARDS
    m, n, k = tuning["BM"], tuning["BN"], tuning["BK"]
    (channels, width), tokens = weight.shape, len(x)
    programs = card(x.device).processors * (1 if tuning is _HOPPER else 2)
    launch(
        biased_product,
        min(programs, ceil_div(channels, m) * ceil_div(tokens, n)),
        x.device,
        TensorDescriptor.from_tensor(_aligned(weight), [m, k]),
        TensorDescriptor.from_tensor(_aligned(x), [n, k]),
        bias.contiguous(),
        TensorDescriptor.from_tensor(out, [m, n]),
        *(channels, tokens, width),
        **tuning,
    )
    return out


@_biased_product.register_fake
def _empty_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    channels, tokens = weight.shape[0], x.shape[0]
    return x.new_empty_strided((channels, tokens), (ceil_div(tokens, _ALIGNMENT) * _ALIGNMENT, 1))


def _aligned(matrix: Tensor) -> Tensor:
    if matrix.is_contiguous() and matrix.stride(0) % _ALIGNMENT == matrix.data_ptr() % 16 == 0:
        return matrix
    aligned = matrix.new_zeros(len(matrix), ceil_div(matrix.shape[1], _ALIGNMENT) * _ALIGNMENT)
    aligned[:, : matrix.shape[1]] = matrix
    return aligned
