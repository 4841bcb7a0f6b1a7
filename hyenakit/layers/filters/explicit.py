"""A filter that stores its taps."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Device, Placement
from hyenakit.layers.checks import check_counts, check_flags, checked_groups
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.documents import convolved
from hyenakit.layers.filters.base import Filter
from hyenakit.layers.registry import register_layer
from hyenakit.layers.streaming import Step, read_runs
from hyenakit.ops.runtime.convolution import gated, per_channel
from hyenakit.ops.runtime.precision import working_dtype
from hyenakit.ops.steps.operands import Taps


@register_layer
class ExplicitFilter(Filter):
    """A short causal filter. `taps` is (groups, taps), and tap 0 meets the current position.

    Each of the `groups` rows serves a run of consecutive channels; by default, one channel.
    `skip` adds `skip * u`, and `bias` a constant, to each channel.
    """

    _stays_float32 = False
    _state_name = "history"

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
        groups = checked_groups(groups, "channels", channels)
        check_counts(taps=taps)
        check_flags(skip=skip, bias=bias)
        self.channels = channels
        placement = Placement(device=device, dtype=dtype)
        self.taps = nn.Parameter(torch.empty(groups, taps, **placement))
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

    def impulse_response(self, length: int) -> Tensor:
        return per_channel(F.pad(self.taps, (0, length - self.taps.shape[1])), self.channels)

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        *,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        (segments, step, length), backend = context, self.backends["fir_conv"]
        op = partial(ops.fir_conv, k=self.taps, skip=self.skip, bias=self.bias, backend=backend)
        if step is None:
            return convolved(op, u, pre_gate, post_gate, segments)
        taps, gates = self._operands(u, step), {"pre_gate": pre_gate, "post_gate": post_gate}
        if (y := self._stepped("fir_conv", u, taps, step, **gates)) is None:
            y = op(u, pre_gate=pre_gate, post_gate=post_gate, history=taps.history)
            end = u.shape[2] if length is None else length
            step.keep(self, "history", _latest(taps.history, u, pre_gate, step.real(end)))
        return y

    def extra_repr(self) -> str:
        return f"groups={self.taps.shape[0]}, taps={self.taps.shape[1]}"

    def _has_operands(self, u: Tensor) -> bool:
        return True

    def _operands(self, u: Tensor, step: Step) -> Taps:
        history = step.recall(self, "history", *u.shape[:2], self.taps.shape[1] - 1)
        return Taps(history, self.taps, self.skip, self.bias)

    def _empty_parts(self, batch: int, max_length: int | None) -> dict[str, Tensor]:
        shape = batch, self.channels, self.taps.shape[1] - 1
        return {"history": self.taps.new_zeros(shape, dtype=working_dtype(self.taps))}


def _latest(history: Tensor, u: Tensor, pre_gate: Tensor | None, counts: Tensor | int) -> Tensor:
    """The history after each row's real positions of `pre_gate * u`."""
    size = history.shape[2]
    if isinstance(counts, Tensor):
        return read_runs(torch.cat([history, gated(u, pre_gate)], 2), 2, counts, size)
    tail = (..., slice(max(counts - size, 0), counts))
    x = gated(u[tail], None if pre_gate is None else pre_gate[tail])
    return torch.cat([history[..., x.shape[2] :], x], 2)
