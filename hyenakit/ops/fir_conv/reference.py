"""The specification of `fir_conv`, in PyTorch for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.runtime.convolution import gated, per_channel, plus_skip, toeplitz

# Up to here, shifted copies of the input are cheaper than matrix products.
_FEW_TAPS = 4


def fir_conv(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    x = gated(u, pre_gate)
    k = per_channel(k.to(x.dtype), x.shape[1])
    if history is None:
        y = _convolve(x, k)
    else:
        y = _convolve(torch.cat([history.to(x.dtype), x], -1), k)[..., history.shape[-1] :]
    y = plus_skip(y, x, skip)
    if bias is not None:
        y = y + bias[:, None]
    return gated(y, post_gate).to(u.dtype)


def _convolve(x: Tensor, k: Tensor) -> Tensor:
    """Not `F.conv1d`: it rounds float32 to TF32 on a GPU, and is slow per channel on a CPU."""
    length, taps = x.shape[-1], k.shape[-1]
    if taps <= _FEW_TAPS:
        padded = F.pad(x, (taps - 1, 0))
        y = k[:, :1] * x
        for lag in range(1, taps):
            y = torch.addcmul(y, k[:, lag, None], padded.narrow(-1, taps - 1 - lag, length))
        return y
    if 0 < length <= taps:  # The later taps meet nothing.
        return torch.einsum("bci,cij->bcj", x, toeplitz(k[:, :length]))
    # In chunks as long as the filter, each output chunk reads its own input and the one before.
    chunks = F.pad(x, (taps, -length % taps)).unflatten(-1, (-1, taps))
    pairs = torch.cat([chunks[:, :, :-1], chunks[:, :, 1:]], -1)
    y = torch.einsum("bcni,cij->bcnj", pairs, toeplitz(k, before=taps))
    return y.flatten(2)[..., :length]
