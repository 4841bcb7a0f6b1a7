"""A filter that stores its taps."""

from typing import Any

import torch
from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers.base import Device, Placement
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.filters.base import Filter
from hyenakit.layers.streaming import read_runs
from hyenakit.ops.runtime.convolution import gated
from hyenakit.ops.runtime.precision import working_dtype


class ExplicitFilter(Filter):
    """A short causal filter. `taps` is (groups, taps), and tap 0 meets the current position.

    Each of the `groups` rows serves a run of consecutive channels; by default, one channel.
    """

    def __init__(
        self,
        channels: int,
        taps: int,
        *,
        groups: int | None = None,
        skip: bool = False,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        placement = Placement(device=device, dtype=dtype)
        self.taps = nn.Parameter(torch.empty(groups or channels, taps, **placement))
        self.skip = nn.Parameter(torch.empty(channels, **placement)) if skip else None
        self.bias = nn.Parameter(torch.empty(channels, **placement)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw taps that fade with the lag, and keep the variance of white noise on average."""
        envelope = 1 / torch.arange(1, self.taps.shape[1] + 1, device=self.taps.device)
        self.taps.normal_().mul_(envelope / envelope.norm())
        if self.skip is not None:
            self.skip.normal_()
        if self.bias is not None:
            self.bias.zero_()

    def empty_state(self, batch: int, channels: int, max_length: int | None) -> list[Tensor]:
        shape = batch, channels, self.taps.shape[1] - 1
        return [self.taps.new_zeros(shape, dtype=working_dtype(self.taps))]

    def forward(
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        *,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        (segments, step, _), backend = context, self.backends["fir_conv"]
        weights = self.taps, self.skip
        options: dict[str, Any] = {"bias": self.bias, "pre_gate": pre_gate, "post_gate": post_gate}
        if step is None:
            return ops.fir_conv(u, *weights, **options, segments=segments, backend=backend)
        old = step.recall(*u.shape[:2], self.taps.shape[1] - 1)
        if name := self._step_backend("fir", u, old, *weights, *options.values()):
            y, new = ops.fir_step(
                u, *weights, **options, history=old, counts=step.counts, backend=name
            )
        else:
            y = ops.fir_conv(u, *weights, **options, history=old, backend=backend)
            new = _latest(old, u, pre_gate, step.counts)
        step.keep(new)
        return y

    def extra_repr(self) -> str:
        return f"groups={self.taps.shape[0]}, taps={self.taps.shape[1]}"


def _latest(history: Tensor, u: Tensor, pre_gate: Tensor | None, counts: Tensor | None) -> Tensor:
    """The history after each row's real positions of `pre_gate * u`."""
    size = history.shape[2]
    if counts is not None:
        return read_runs(torch.cat([history, gated(u, pre_gate)], 2), 2, counts, size)
    tail = (..., slice(max(u.shape[2] - size, 0), None))
    x = gated(u[tail], None if pre_gate is None else pre_gate[tail])
    return torch.cat([history[..., x.shape[2] :], x], 2)
