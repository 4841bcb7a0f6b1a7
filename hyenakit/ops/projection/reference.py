"""The specification of `projection`, in PyTorch for any device."""

import torch
from torch import Tensor


def projection(x: Tensor, weight: Tensor, bias: Tensor | None, streams: int) -> tuple[Tensor, ...]:
    weights = weight.chunk(streams)
    if bias is None:
        return tuple(w @ x.T for w in weights)
    biases = bias[:, None].chunk(streams)
    return tuple(torch.addmm(b, w, x.T) for b, w in zip(biases, weights, strict=True))
