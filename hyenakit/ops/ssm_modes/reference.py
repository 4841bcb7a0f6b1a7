"""The specification of `ssm_modes`, in PyTorch for any device."""

import torch
from torch import Tensor


def ssm_modes(
    log_step: Tensor, log_decay: Tensor, frequency: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    step = log_step.exp()[:, None, None]
    return step * torch.stack((-log_decay.exp(), frequency), dim=-1), step * weight
