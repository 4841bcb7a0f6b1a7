"""Hyena's long filter: a small sine network of the lag, under a decaying window."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers.base import Device
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.filters.base import Float32Filter
from hyenakit.layers.streaming import Step, check_room, is_readable, read_runs, write_runs
from hyenakit.ops.runtime.precision import output_dtype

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

    def taps(self, length: int, stage: int = 0, direction: int = 0) -> Tensor:
        """One filter's first `length` taps, up to `max_length` of them: (channels, taps)."""
        return ops.hyena_filter(
            self.features[: min(length, len(self.features))],
            list(self.weights),
            list(self.biases),
            self.frequency,
            _row(_row(self.readout, stage), direction),
            self.decay[stage, direction, :, 0],
            self.gain[stage, direction, :, 0],
            self.window_shift,
            backend=self.backends["hyena_filter"],
        )

    def empty_state(self, batch: int, channels: int, max_length: int | None) -> list[Tensor]:
        limit = len(self.features)
        if max_length is not None and max_length > limit:
            raise ValueError(f"max_length must be at most the layer's {limit}, got {max_length}")
        shape, dtype = (batch, channels, max_length or limit), output_dtype(self.skip)
        histories = [self.skip.new_zeros(shape, dtype=dtype) for _ in self.skip]
        return [self.skip.new_zeros(batch, dtype=torch.int64), *histories]

    def forward(
        self,
        u: Tensor,
        *pre_gates: Tensor,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        """Gate and convolve u once per stage, then apply `post_gate`."""
        segments, step, length = context
        length, limit = u.shape[2] if length is None else length, len(self.features)
        if step is None and length > limit:
            raise ValueError(f"length must be at most max_length={limit}, got {length}")
        if step is not None:
            u = self._advance(u, pre_gates, step)
            return u if post_gate is None else u * post_gate
        for stage, pre_gate in enumerate(pre_gates):
            if self.readout.shape[1] == 2 and segments is None and length < u.shape[2]:
                pre_gate[..., length:].zero_()  # The future must not hold the padding.
            gate = post_gate if stage == len(pre_gates) - 1 else None
            u = self._convolve(u, stage, pre_gate=pre_gate, post_gate=gate, segments=segments)
        return u

    def _advance(self, u: Tensor, pre_gates: tuple[Tensor, ...], step: Step) -> Tensor:
        """Add the new inputs to each stage's history, and convolve all of that."""
        batch, channels, length = u.shape
        seen = step.recall(batch)
        step.keep(seen + step.real(length))
        for stage, pre_gate in enumerate(pre_gates):
            history = step.recall(batch, channels, None)
            check_room(seen, length, history.shape[2])
            history = write_runs(history, 2, seen, u * pre_gate)
            step.keep(history)
            # On a GPU one shape serves every step, and so does one kernel and one CUDA graph.
            if seen.is_cpu and is_readable(seen) and batch:
                history = history[..., : int(seen.max()) + length]
            u = read_runs(self._convolve(history.to(u.dtype), stage), 2, seen, length)
        return u

    def _convolve(self, u: Tensor, stage: int, **options: Any) -> Tensor:
        length, bidirectional = max(u.shape[-1], 1), self.readout.shape[1] == 2
        return ops.fft_conv(
            u,
            self.taps(length, stage),
            _row(self.skip, stage),
            k_future=self.taps(length, stage, direction=1) if bidirectional else None,
            backend=self.backends["fft_conv"],
            **options,
        )

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.decay.device, dtype=self.decay.dtype)


def _row(x: Tensor, index: int) -> Tensor:
    """x[index]. The gradient of an only row is then a view, and not zeros and a copy."""
    return x.squeeze(0) if len(x) == 1 else x[index]
