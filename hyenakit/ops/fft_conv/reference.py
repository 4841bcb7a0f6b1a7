"""The specification of `fft_conv`, in PyTorch for any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyenakit.ops.runtime.convolution import gated, per_channel, plus_skip

ACTIVATIONS = {"gelu": F.gelu, "silu": F.silu}


def fft_conv(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    activation: str | None = None,
    dropout_mask: Tensor | None = None,
    k_future: Tensor | None = None,
) -> Tensor:
    x = gated(u, pre_gate)
    y = plus_skip(_convolve(x, k, k_future), x, skip)
    if activation is not None:
        y = ACTIVATIONS[activation](y)  # type: ignore[operator]
    if dropout_mask is not None:
        y = y * dropout_mask[..., None]
    return gated(y, post_gate).to(u.dtype)


def _convolve(x: Tensor, k: Tensor, k_future: Tensor | None) -> Tensor:
    _, channels, length = x.shape
    if x.numel() == 0:  # FFT libraries reject empty input. The filters still get a zero gradient.
        return x * (k.sum() if k_future is None else k.sum() + k_future.sum())
    size = 2
    while size < 2 * length:
        size *= 2
    # One period of a circular filter: the past from its start, the future back from its end.
    k = k[:, :length].to(x.dtype)
    period = F.pad(k, (0, size - k.shape[1]))
    if k_future is not None:
        k_future = k_future[:, : length - 1].to(x.dtype)
        period = period + F.pad(k_future.flip(1), (size - k_future.shape[1], 0))
    spectrum = _times(torch.fft.rfft(x, n=size), per_channel(torch.fft.rfft(period), channels))
    return torch.fft.irfft(spectrum, n=size)[..., :length]


def _times(a: Tensor, b: Tensor) -> Tensor:
    """a * b. torch.compile fuses real products, and on a GPU fails to differentiate this one."""
    if not torch.compiler.is_compiling():
        return a * b
    (p, q), (r, s) = torch.view_as_real(a).unbind(-1), torch.view_as_real(b).unbind(-1)
    return torch.view_as_complex(torch.stack([p * r - q * s, p * s + q * r], -1))
