"""The specification of `padding`, in PyTorch for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.runtime.checks import PADDING


def padding(x: Tensor, segments: Tensor | None, length: int, dtype: torch.dtype, _: bool) -> Tensor:
    x = x[:, :length].to(dtype)
    if segments is not None:
        x = x.where((segments != PADDING)[..., None], 0)
    return x.contiguous() if x.shape[1] == length else F.pad(x, (0, 0, 0, length - x.shape[1]))
