"""Hyena's long filter: a small sine network of the lag, under a decaying window."""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers.base import Device
from hyenakit.layers.checks import check_counts, check_flags, check_number
from hyenakit.layers.filters.base import Filter, at_least_float32
from hyenakit.layers.registry import register_layer

MOST_STAGES = 63
SINE_LAYERS = 3
SINE_FREQUENCY = 10.0


class Parameters(nn.Module):
    """A list that is called for its parameters, since an offloader fetches them on a call."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        for index, tensor in enumerate(tensors):
            self.register_parameter(str(index), nn.Parameter(tensor))

    def forward(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._parameters]


@register_layer
class ImplicitFilter(Filter):
    """Hyena's filter, for inputs of up to `max_length`: a sine network of the lag, in a window.

    k[t] = gain * (exp(-decay * t) + window_shift) * (readout @ sines(features[t]))

    The network maps `features` features of a lag through layers of `width`. It gives the taps of
    `stages` convolutions in a row, and with `causal=False` also taps for the future.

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
        stages: int = 1,
        causal: bool = True,
        features: int = 5,
        width: int = 64,
        window_shift: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(channels=channels, max_length=max_length, features=features, width=width)
        check_counts(stages=stages, maximum=MOST_STAGES)
        check_flags(causal=causal)
        check_number("window_shift", window_shift, minimum=0)
        self.max_length, self.stages, self.causal = max_length, stages, causal
        self.window_shift = window_shift
        placement = at_least_float32(device, dtype)
        rows = (stages, 1 if causal else 2, channels)
        fan_ins = [features] + [width] * (SINE_LAYERS - 1)
        self.weights = Parameters(torch.empty(width, n, **placement) for n in fan_ins)
        self.biases = Parameters(torch.empty(width, **placement) for _ in fan_ins)
        self.frequency = nn.Parameter(torch.empty(width, **placement))
        self.readout = nn.Parameter(torch.empty(*rows, width, **placement))
        self.skip = nn.Parameter(torch.empty(stages, channels, **placement))
        self.register_buffer("features", torch.empty(max_length, features, **placement))
        self.register_buffer("decay", torch.empty(*rows, 1, **placement))
        self.register_buffer("gain", torch.empty(*rows, 1, **placement))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight, bias in zip(self.weights(), self.biases(), strict=True):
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
            self.weights(),
            self.biases(),
            self.frequency,
            _row(_row(self.readout, stage), direction),
            self.decay[stage, direction, :, 0],
            self.gain[stage, direction, :, 0],
            self.window_shift,
            backend=self.backends["hyena_filter"],
        )

    def impulse_response(self, length: int) -> Tensor:
        """That of the first stage, over the past. It ends at `max_length`."""
        return self.taps(length)

    def _convolution(self, u: Tensor, stage: int) -> partial[Tensor]:
        length = max(u.shape[2], 1)
        return partial(
            ops.fft_conv,
            k=self.taps(length, stage),
            skip=_row(self.skip, stage),
            k_future=None if self.causal else self.taps(length, stage, direction=1),
            backend=self.backends["fft_conv"],
        )

    def _a_number_per_channel(self) -> Tensor:
        return self.skip[0]

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.decay.device, dtype=self.decay.dtype)


def _row(x: Tensor, index: int) -> Tensor:
    """x[index]. The gradient of an only row is then a view, and not zeros and a copy."""
    return x.squeeze(0) if len(x) == 1 else x[index]
