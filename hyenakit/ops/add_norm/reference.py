"""The specification of `add_norm`, in PyTorch for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x = x if branch is None else x + branch
    return F.rms_norm(x, weight.shape, weight, eps).to(dtype), x
