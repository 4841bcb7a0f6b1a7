"""The specification of `hyena_filter`, in PyTorch for any device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def hyena_filter(
    features: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    frequency: Tensor,
    readout: Tensor,
    decay: Tensor,
    gain: Tensor,
    shift: float,
) -> Tensor:
    hidden = features
    for weight, bias in zip(weights, biases, strict=True):
        hidden = torch.sin(frequency * F.linear(hidden, weight, bias))
    lags = torch.arange(features.shape[0], device=decay.device, dtype=decay.dtype)
    window = torch.exp(-decay[:, None] * lags)
    return (window + shift if shift else window) * ((gain[:, None] * readout) @ hidden.T)
