"""The Triton backend of `cross_entropy`, as a PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.launch import launch
from hyenakit.ops.runtime.operators import operator

_MOST_WARPS = 16


def refuses(logits: Tensor, *_: Any) -> str | None:
    return triton_support.refusal(logits)


@operator("cross_entropy")
def cross_entropy(logits: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    from hyenakit.ops.cross_entropy.kernels import RUN, loss_and_gradient

    (rows, columns), outputs = logits.shape, _empty_outputs(logits)
    warps = min(1 << ((columns - 1) // (32 * RUN.value)).bit_length(), _MOST_WARPS)
    arguments = logits.contiguous(), targets.contiguous(), *outputs, columns, classes, 32 * warps
    launch(loss_and_gradient, rows, logits.device, *arguments, num_warps=warps)
    return outputs


@cross_entropy.register_fake
def _empty_outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], dtype=torch.float32), logits.new_empty(logits.shape)
