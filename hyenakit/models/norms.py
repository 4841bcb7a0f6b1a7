"""The norms that a model's config can name."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class OutsideRMSNorm(nn.RMSNorm):
    """weight * x / (rms(x) + eps), with the epsilon outside the root."""

    eps: float

    def forward(self, x: Tensor) -> Tensor:
        # PyTorch's fused norm times a factor near 1, which spares a float32 copy of x.
        wide, inside = torch.promote_types(x.dtype, torch.float32), self.eps**2
        rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide) * x.shape[-1] ** -0.5
        normed = F.rms_norm(x, self.normalized_shape, self.weight, inside)
        return normed * ((rms * rms + inside).sqrt() / (rms + self.eps)).to(normed.dtype)


NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm, "rms_outside": OutsideRMSNorm}
