"""Hyena's long filter: a small sine network of the lag, under a decaying window."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Device
from hyenakit.layers.filters.base import Float32Filter
from hyenakit.ops.precision import autocast_disabled

SINE_LAYERS = 3
SINE_FREQUENCY = 10.0


class ImplicitFilter(Float32Filter):
    """`stages` long convolutions in a row, whose taps all come from one network.

    k[t] = gain * (exp(-decay * t) + window_shift) * (readout @ sines(features[t]))

    `features`, `decay` and `gain` are buffers: saved, but not trained. The rows of `readout` run
    over (stage, direction, channel), where the directions are the past and then any future.
    """

    features: Tensor
    decay: Tensor
    gain: Tensor

    def __init__(
        self,
        channels: int,
        max_length: int,
        *,
        stages: int,
        causal: bool,
        features: int,
        width: int,
        window_shift: float,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        placement = self.placement(device, dtype)
        self.window_shift = window_shift
        rows = (stages, 1 if causal else 2, channels)
        fan_ins = [features] + [width] * (SINE_LAYERS - 1)
        self.weights = nn.ParameterList(torch.empty(width, n, **placement) for n in fan_ins)
        self.biases = nn.ParameterList(torch.empty(width, **placement) for _ in fan_ins)
        self.frequency = nn.Parameter(torch.empty(width, **placement))
        self.readout = nn.Parameter(torch.empty(*rows, width, **placement))
        self.skip = nn.Parameter(torch.empty(stages, channels, **placement))
        self.register_buffer("features", torch.empty(max_length, features, **placement))
        self.register_buffer("decay", torch.empty(*rows, 1, **placement))
        self.register_buffer("gain", torch.empty(*rows, 1, **placement))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight, bias in zip(self.weights, self.biases, strict=True):
            weight.normal_(std=math.sqrt(2 / weight.shape[1]) / SINE_FREQUENCY)
            bias.zero_()
        self.frequency.fill_(SINE_FREQUENCY)
        self.readout.normal_(std=math.sqrt(2 / self.readout.shape[-1]))
        self.skip.normal_()

        # Features and windows are laid out on a log scale of lags. On a linear one, a large
        # max_length would leave the filter unable to tell nearby positions apart.
        max_length, features = self.features.shape
        log_lag = self._range(max_length).log1p() / math.log1p(max_length)
        self.features.copy_(torch.cos(math.pi * log_lag.outer(1 + self._range(features))))
        channels = self.skip.shape[1]
        self.decay.copy_(max_length ** -(self._range(channels)[:, None] / channels))
        # Unit energy under each window keeps the output's scale whatever max_length is.
        self.gain.copy_((0.5 / self.decay + max_length * self.window_shift**2).rsqrt())

    def taps(self, length: int) -> Tensor:
        """The filters' first `length` taps, as (stages, directions, channels, length)."""
        if length > len(self.features):
            raise ValueError(
                f"length must be at most max_length={len(self.features)}, got {length}"
            )
        with autocast_disabled(self.features.device):
            hidden = self.features[:length]
            for weight, bias in zip(self.weights, self.biases, strict=True):
                hidden = torch.sin(self.frequency * F.linear(hidden, weight, bias))
            window = torch.exp(-self.decay * self._range(length))
            if self.window_shift:
                window = window + self.window_shift
            readout = (self.gain * self.readout).flatten(0, 2)
            return window * (readout @ hidden.T).view_as(window)

    def forward(self, u: Tensor, *pre_gates: Tensor, post_gate: Tensor | None = None) -> Tensor:
        """Gate and convolve u once per stage, then apply `post_gate`."""
        post_gates = [None] * (len(pre_gates) - 1) + [post_gate]
        stages = zip(self.taps(u.shape[-1]), self.skip, pre_gates, post_gates, strict=True)
        for (past, *future), skip, pre, post in stages:
            u = ops.fft_conv(
                u,
                past,
                skip,
                pre_gate=pre,
                post_gate=post,
                k_future=future[0] if future else None,
                backend=self.backends["fft_conv"],
            )
        return u

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.decay.device, dtype=self.decay.dtype)
