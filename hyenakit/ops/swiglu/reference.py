"""SwiGLU in plain PyTorch."""

from torch import Tensor
from torch.nn import functional as F


def swiglu(
    x: Tensor, w12: Tensor, w3: Tensor, *, b12: Tensor | None = None, b3: Tensor | None = None
) -> Tensor:
    gate, value = F.linear(x, w12, b12).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * value, w3, b3)
