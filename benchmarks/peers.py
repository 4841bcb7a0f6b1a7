"""The convolutions to compare: ours, and what people run without a fused kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Peer
from hyenakit import ops

Shape = tuple[int, int, int]
OURS = "hyenakit"

_CHECKED_CHANNELS = 8


@dataclass(frozen=True)
class Problem:
    """post_gate * conv(pre_gate * u, k) on random inputs, and the peers that compute it."""

    signals: list[Tensor]  # u, pre_gate, post_gate
    k: Tensor
    peers: dict[str, Peer]

    def error(self, name: str) -> float:
        """A peer's relative error against float64, on channels spread over the whole width."""
        channels = slice(None, None, max(1, len(self.k) // _CHECKED_CHANNELS))
        with torch.no_grad():
            u, pre_gate, post_gate = (x[:, channels].double() for x in self.signals)
            want = torch_fft(u, pre_gate, post_gate, self.k[channels].double())
        got = self.peers[name].forward().detach()[:, channels]
        return float((got - want).norm() / want.norm())


def torch_fft(u: Tensor, pre_gate: Tensor, post_gate: Tensor, k: Tensor) -> Tensor:
    """The baseline: gates in the input's dtype, and transforms of twice its length in k's."""
    length = u.shape[-1]
    spectrum = torch.fft.rfft((u * pre_gate).to(k.dtype), n=2 * length)
    y = torch.fft.irfft(spectrum * torch.fft.rfft(k, n=2 * length), n=2 * length)
    return y[..., :length].to(u.dtype) * post_gate


def conv1d(u: Tensor, pre_gate: Tensor, post_gate: Tensor, k: Tensor) -> Tensor:
    channels, taps = k.shape
    y = F.conv1d(u * pre_gate, k.flip(1)[:, None].to(u.dtype), padding=taps - 1, groups=channels)
    return y[..., : u.shape[-1]] * post_gate


def _signals(shape: Shape, device: str) -> list[Tensor]:
    return [
        torch.randn(shape, device=device, dtype=torch.bfloat16).requires_grad_() for _ in range(3)
    ]


def _peer(fn: Callable[..., Tensor], *tensors: Tensor) -> Peer:
    return Peer(lambda: fn(*tensors), tensors)


def _ours(op: Callable[..., Tensor], backend: str) -> Callable[..., Tensor]:
    return lambda u, pre, post, *weights: op(
        u, *weights, pre_gate=pre, post_gate=post, backend=backend
    )


def fft_problem(shape: Shape, device: str = "cuda", backend: str = "triton") -> Problem:
    signals = _signals(shape, device)
    k = (torch.randn(shape[1:], device=device) / math.sqrt(shape[2])).requires_grad_()
    functions = {"torch.fft": torch_fft, OURS: _ours(ops.fft_conv, backend)}
    return Problem(signals, k, {name: _peer(fn, *signals, k) for name, fn in functions.items()})


def modal_problem(shape: Shape, device: str = "cuda", backend: str = "triton") -> Problem:
    """32 complex modes, as S4D-Lin starts. The baseline is handed the finished filter."""
    signals, (_, channels, length) = _signals(shape, device), shape
    steps = torch.logspace(-3, -1, channels, device=device)[:, None]
    log_poles = steps * (-0.5 + 1j * math.pi * torch.arange(32, device=device))
    residues = steps * torch.randn_like(log_poles)
    lags = torch.arange(length, device=device, dtype=torch.float64)
    k = torch.zeros(channels, length, device=device)
    for log_pole, residue in zip(log_poles.T, residues.T, strict=True):
        k += (residue[:, None] * torch.exp(log_pole[:, None] * lags)).real
    ours = _ours(lambda *args, **kwargs: ops.modal_conv(*args, **kwargs)[0], backend)
    peers = {
        "torch.fft": _peer(torch_fft, *signals, k.requires_grad_()),
        OURS: _peer(ours, *signals, log_poles.requires_grad_(), residues.requires_grad_()),
    }
    return Problem(signals, k, peers)


def fir_problem(shape: Shape, taps: int, device: str = "cuda", backend: str = "triton") -> Problem:
    signals = _signals(shape, device)
    k = (torch.randn(shape[1], taps, device=device) / math.sqrt(taps)).requires_grad_()
    functions = {
        "conv1d": conv1d,
        "conv1d, compiled": torch.compile(conv1d, dynamic=False),
        OURS: _ours(ops.fir_conv, backend),
    }
    return Problem(signals, k, {name: _peer(fn, *signals, k) for name, fn in functions.items()})
