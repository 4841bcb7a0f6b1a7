"""A linear head and its cross-entropy together, so that all the logits never exist at once.

Rows go through in chunks. A chunk's gradients are taken while its logits are at hand, so nothing
is recomputed: these are the same three matrix products as in the plain loss.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.data.batches import NO_TARGET
from hyenakit.ops.runtime.precision import autocast_disabled, output_dtype

CHUNK_LOGITS = 2**28
ALIGNMENT = 64  # Tensor cores are several times slower on a vocabulary such as 50,257.


def head_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, compiled: bool = False
) -> Tensor:
    """The summed cross-entropy of the logits `x @ weight.T`, leaving out each NO_TARGET.

    x is (rows, d_model), weight is (vocabulary, d_model) and targets is (rows,).
    """
    if torch.is_grad_enabled():
        chunk = _compiled_loss_and_gradients() if compiled else _loss_and_gradients
        return _HeadCrossEntropy.apply(x, weight, targets, chunk)
    padded = _padded(weight)
    with autocast_disabled(x.device):
        losses = [
            F.nll_loss(
                _log_probabilities(rows, padded, len(weight)),
                wanted,
                ignore_index=NO_TARGET,
                reduction="sum",
            )
            for rows, wanted in _chunks(x, targets, len(padded))
        ]
    return torch.stack(losses).sum()


class _HeadCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, chunk: Callable[..., Any]
    ) -> Tensor:
        padded = _padded(weight)
        grad_weight = torch.zeros_like(padded, dtype=torch.float32)
        with autocast_disabled(x.device):
            results = [
                chunk(rows, padded, wanted, len(weight), grad_weight)
                for rows, wanted in _chunks(x.detach(), targets, len(padded))
            ]
        losses, grads_x = zip(*results, strict=True)
        ctx.save_for_backward(torch.cat(grads_x), grad_weight[: len(weight)])
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_x, grad_weight = ctx.saved_tensors
        scale = grad.view(1)  # With a dimension, it makes a bfloat16 product float32.
        return grad_x * scale, grad_weight * scale, None, None


def _padded(weight: Tensor) -> Tensor:
    return F.pad(weight.to(output_dtype(weight)), (0, 0, 0, -len(weight) % ALIGNMENT))


def _chunks(x: Tensor, targets: Tensor, vocabulary: int) -> list[tuple[Tensor, Tensor]]:
    rows = 2 ** int(math.log2(CHUNK_LOGITS / vocabulary))  # It divides the usual batches.
    return list(zip(x.split(rows), targets.split(rows), strict=True))


def _log_probabilities(x: Tensor, padded: Tensor, vocabulary: int) -> Tensor:
    logits = x.to(padded.dtype) @ padded.T
    logits[:, vocabulary:].fill_(-math.inf)
    return logits.log_softmax(1, dtype=torch.float32)


def _loss_and_gradients(
    x: Tensor, padded: Tensor, targets: Tensor, vocabulary: int, grad_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's loss and the gradient of its x. The weight's is added to `grad_weight`."""
    x, counted, wanted = x.to(padded.dtype), targets[:, None] != NO_TARGET, targets.clamp(min=0)
    log_p = _log_probabilities(x, padded, vocabulary)
    log_p_wanted = log_p.gather(1, wanted[:, None])
    # softmax - one_hot. Subtracting before rounding keeps the small gradient of a sure prediction.
    grad_logits = log_p.exp_().to(x.dtype)
    grad_logits.scatter_(1, wanted[:, None], log_p_wanted.expm1().to(x.dtype))
    grad_weight += grad_logits.T @ (x * counted)
    return -(log_p_wanted * counted).sum(), (grad_logits @ padded) * counted


@cache
def _compiled_loss_and_gradients() -> Callable[..., Any]:
    return torch.compile(_loss_and_gradients, dynamic=False, fullgraph=True)
