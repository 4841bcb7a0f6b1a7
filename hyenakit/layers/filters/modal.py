"""Filters that are sums of exponentials: k[t] = Re sum_n residues[n] * exp(log_poles[n] * t)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Device
from hyenakit.layers.checks import check_counts, check_number, checked_groups
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.documents import convolved
from hyenakit.layers.filters.base import Filter, at_least_float32
from hyenakit.layers.registry import is_built_in, register_layer
from hyenakit.layers.streaming import Step, read_runs
from hyenakit.ops.modal_conv import on_padded, triton_backend
from hyenakit.ops.modal_conv.reference import Poles, decay_over
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.convolution import per_channel
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.ops.runtime.precision import as_complex, as_reals, output_dtype
from hyenakit.ops.steps.operands import Modes

StepRange = Sequence[float]
"""The least and the greatest of the steps that are drawn at the start, evenly on a log scale."""


class SumOfModes(Filter):
    """A filter of unbounded length, plus a skip term. Subclasses say what its modes are."""

    skip: nn.Parameter
    weight: nn.Parameter  # As many numbers for each row as a channel's state has.
    _state_name = "modes"

    def __init__(self, channels: int, modes: int, step_range: StepRange) -> None:
        super().__init__()
        check_counts(modes=modes)
        if not isinstance(step_range, list | tuple) or len(step_range) != 2:
            raise TypeError(f"step_range must be two numbers, got {step_range!r}")
        for step in step_range:
            check_number("step_range", step, minimum=0)
        if not 0 < step_range[0] <= step_range[1]:
            raise ValueError(f"step_range must have 0 < least <= greatest, got {step_range}")
        self.channels, self.step_range = channels, tuple(step_range)

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        """The log-poles and the residues, each (rows, modes). `backend` is that of `ssm_modes`."""
        raise NotImplementedError

    def impulse_response(self, length: int) -> Tensor:
        log_poles, residues = self.modes()
        return per_channel(Poles(log_poles, residues).taps(residues, length), self.channels)

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        *,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        (_, channels, length), (segments, step, own) = u.shape, context
        backend, gates = self.backends["modal_conv"], {"pre_gate": pre_gate, "post_gate": post_gate}
        if step is not None:
            modes = self._operands(u, step)
            if (y := self._stepped("modal_conv", u, modes, step, **gates)) is not None:
                return y
        # Beside a reference, a kernel for the modes would only cost the second derivative.
        kernels = backend in (AUTO, "triton") and not triton_support.refusal(u, output_dtype(u))
        log_poles, residues = self.modes(self.backends["ssm_modes"] if kernels else "reference")
        weights = log_poles, residues, per_channel(self.skip, channels)
        if step is None:

            def op(u: Tensor, **options: Any) -> Tensor:
                return ops.modal_conv(u, *weights, **options, backend=backend)[0]

            return convolved(op, u, pre_gate, post_gate, segments)
        old, counts = as_complex(modes.state) if residues.is_complex() else modes.state, step.counts
        stop = own if counts is None and own != length else None
        if stop is not None and kernels and not triton_backend.refuses(u, log_poles):
            y, new = on_padded(stop, u, *weights, **gates, state=old)
        else:
            y, new = ops.modal_conv(
                u, *weights, pre_gate=pre_gate, post_gate=post_gate, state=old, backend=backend
            )
            counts = counts if stop is None else u.new_full((len(u),), stop, dtype=torch.int64)
        if counts is not None:
            # `new` has run on over the padding. Absorb the real inputs again, moved to the end.
            x = F.pad(u if pre_gate is None else u * pre_gate, (length, 0))
            _, added = ops.modal_conv(read_runs(x, 2, counts, length), *weights, backend=backend)
            new = decay_over(log_poles, residues, counts, channels) * old + added
        step.keep(self, "modes", as_reals(new))
        return y

    def _has_operands(self, u: Tensor) -> bool:
        """They are the parameters, which a subclass may turn into other modes."""
        return is_built_in(type(self))

    def _operands(self, u: Tensor, step: Step) -> Modes:
        state = step.recall(self, "modes", *u.shape[:2], self.weight.shape[1:].numel())
        return Modes._make([state, *(getattr(self, name, None) for name in Modes._fields[1:])])

    def _log_steps(self) -> tuple[float, float]:
        return math.log(self.step_range[0]), math.log(self.step_range[1])

    def _empty_parts(self, batch: int, max_length: int | None) -> dict[str, Tensor]:
        return {"modes": self.weight.new_zeros(batch, self.channels, self.weight[0].numel())}


@register_layer
class ModalFilter(SumOfModes):
    """Real modes. Each decays by exp(log_decay) per position, so training keeps it stable.

    The decays start within `step_range`. Its default, (1e-4, 1), gives memories of 1 to 10,000
    positions. Runs of consecutive channels share each of `groups` filters (default: `channels`).
    """

    def __init__(
        self,
        channels: int,
        modes: int = 16,
        *,
        groups: int | None = None,
        step_range: StepRange | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, modes, (1e-4, 1.0) if step_range is None else step_range)
        rows = checked_groups(groups, "channels", channels)
        placement = at_least_float32(device, dtype)
        self.log_decay = nn.Parameter(torch.empty(rows, modes, **placement))
        self.weight = nn.Parameter(torch.empty(rows, modes, **placement))
        self.skip = nn.Parameter(torch.empty(rows, **placement))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.log_decay, *self._log_steps())
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        nn.init.normal_(self.skip)

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        decay = self.log_decay.exp()
        # A mode sums about 1 / decay positions; scaling by decay makes that an average.
        return -decay, self.weight * decay


@register_layer
class DiagonalSSM(SumOfModes):
    """The state-space model x' = A x + u, y = Re(C x), sampled with a learned step per row.

    A = -exp(log_decay) + i * frequency is diagonal, and C is `weight`, stored as real pairs.
    The poles are exp(step * A) and the residues are step * C. The steps start within `step_range`,
    by default (1e-3, 1e-1), and a row's memory is about 2 / step positions. Runs of consecutive
    channels share each of `groups` rows (default: `channels`).
    """

    def __init__(
        self,
        channels: int,
        modes: int = 32,
        *,
        groups: int | None = None,
        step_range: StepRange | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, modes, (1e-3, 1e-1) if step_range is None else step_range)
        rows = checked_groups(groups, "channels", channels)
        placement = at_least_float32(device, dtype)
        self.log_step = nn.Parameter(torch.empty(rows, **placement))
        self.log_decay = nn.Parameter(torch.empty(rows, modes, **placement))
        self.frequency = nn.Parameter(torch.empty(rows, modes, **placement))
        self.weight = nn.Parameter(torch.empty(rows, modes, 2, **placement))
        self.skip = nn.Parameter(torch.empty(rows, **placement))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """S4D-Lin: A[n] = -1/2 + i * pi * n."""
        n = torch.arange(self.frequency.shape[1], device=self.frequency.device)
        self.log_step.uniform_(*self._log_steps())
        self.log_decay.fill_(math.log(0.5))
        self.frequency.copy_(n).mul_(math.pi)
        self.weight.normal_(std=math.sqrt(2))  # Twice a unit complex normal: a conjugate pair.
        self.skip.normal_()

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        parameters = self.log_step, self.log_decay, self.frequency, self.weight
        log_poles, residues = ops.ssm_modes(*parameters, backend=backend)
        return torch.view_as_complex(log_poles), torch.view_as_complex(residues)
