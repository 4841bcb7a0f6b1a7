"""The maths of the three convolutions, for float64 inputs. It shares no code with hyenakit.

Each function takes its op's arguments and returns a tuple of outputs. Autograd gives gradients.
"""

import math

import torch

_MOST_PRODUCTS = 2**20


def fft_conv(
    u,
    k,
    skip=None,
    pre_gate=None,
    post_gate=None,
    activation=None,
    dropout_mask=None,
    k_future=None,
):
    x = _times(u, pre_gate)
    y = convolve(x, k) + _skipped(x, skip)
    if k_future is not None:
        lags = torch.cat([k_future.new_zeros(len(k_future), 1), k_future], 1)
        y = y + convolve(x.flip(-1), lags).flip(-1)
    if activation == "gelu":
        y = y * (1 + torch.erf(y / math.sqrt(2))) / 2
    if activation == "silu":
        y = y * (1 + torch.tanh(y / 2)) / 2
    if dropout_mask is not None:
        y = y * dropout_mask[:, :, None]
    return (_times(y, post_gate),)


def modal_conv(u, log_poles, residues, skip=None, pre_gate=None, post_gate=None, state=None):
    x, length = _times(u, pre_gate), u.shape[-1]
    log_poles, residues = _for_each_channel(log_poles, u), _for_each_channel(residues, u)
    powers = torch.exp(log_poles[:, :, None] * torch.arange(length + 1, device=u.device))
    responses = residues[:, :, None] * powers
    y = convolve(x, responses.sum(1).real) + _skipped(x, skip)
    last = (x.flip(-1)[:, :, None] * powers[:, :, :length]).sum(-1).to(responses.dtype)
    if state is not None:
        y = y + (state[..., None] * responses[:, :, 1:]).sum(2).real
        last = last + state * powers[:, :, length]
    return _times(y, post_gate), last


def fir_conv(u, k, skip=None, bias=None, pre_gate=None, post_gate=None, history=None):
    x = _times(u, pre_gate)
    history = x[..., :0] if history is None else history
    y = convolve(torch.cat([history, x], -1), k)[..., history.shape[-1] :] + _skipped(x, skip)
    return (_times(y if bias is None else y + bias[:, None], post_gate),)


def convolve(x, k):
    """y[t] = sum over s <= t of k[t - s] * x[s]."""
    small = x.numel() * x.shape[-1] <= _MOST_PRODUCTS
    return (by_sums if small else by_transform)(x, _for_each_channel(k, x))


def by_sums(x, k):
    positions = torch.arange(x.shape[-1], device=x.device)
    lags = positions[:, None] - positions
    matrix = k[:, lags.clamp(0, k.shape[1] - 1)] * ((lags >= 0) & (lags < k.shape[1]))
    return torch.einsum("cts,bcs->bct", matrix, x)


def by_transform(x, k):
    size = 1 << (x.shape[-1] + k.shape[-1] - 2).bit_length()
    product = torch.fft.fft(x, size) * torch.fft.fft(k, size)
    return torch.fft.ifft(product).real[..., : x.shape[-1]]


def _for_each_channel(rows, x):
    return rows.repeat_interleave(x.shape[1] // len(rows), 0)


def _times(x, gate):
    return x if gate is None else x * gate


def _skipped(x, skip):
    return 0 if skip is None else skip[:, None] * x
