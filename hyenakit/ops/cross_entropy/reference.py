"""The specification of `cross_entropy`, in PyTorch for any device."""

import math

import torch
from torch import Tensor


def cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    logits, counted, wanted = x @ weight.T, targets >= 0, targets[:, None].clamp(min=0)
    columns = torch.arange(logits.shape[1], device=logits.device)
    log_p = logits.masked_fill(columns >= classes, -math.inf).log_softmax(1, dtype=torch.float32)
    log_p_wanted = log_p.gather(1, wanted)
    # Subtracting before rounding keeps the small gradient of a sure prediction.
    grad = log_p.exp_().to(logits.dtype).scatter_(1, wanted, log_p_wanted.expm1().to(logits.dtype))
    return -log_p_wanted[:, 0] * counted, grad, counted.float()
