"""Filters that are sums of exponentials: k[t] = Re sum_n residues[n] * exp(log_poles[n] * t)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.base import Device
from hyenakit.layers.context import WHOLE, Context
from hyenakit.layers.filters.base import Float32Filter
from hyenakit.layers.streaming import read_runs
from hyenakit.ops.modal_conv.reference import decay_over
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.convolution import per_channel
from hyenakit.ops.runtime.dispatch import AUTO
from hyenakit.ops.runtime.precision import as_complex, as_reals, output_dtype


class SumOfModes(Float32Filter):
    """A filter of unbounded length, plus a skip term. Subclasses say what its modes are."""

    skip: nn.Parameter

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        """The log-poles and the residues, each (rows, modes). `backend` is that of `ssm_modes`."""
        raise NotImplementedError

    def empty_state(self, batch: int, channels: int, max_length: int | None) -> list[Tensor]:
        residues = as_reals(self.modes()[1])
        return [residues.new_zeros(batch, channels, residues.shape[1])]

    def forward(
        self,
        u: Tensor,
        pre_gate: Tensor | None = None,
        *,
        post_gate: Tensor | None = None,
        context: Context = WHOLE,
    ) -> Tensor:
        (batch, channels, length), (segments, step, _) = u.shape, context
        backend = self.backends["modal_conv"]
        # Beside a reference, a kernel for the modes would only cost the second derivative.
        kernels = backend in (AUTO, "triton") and not triton_support.refusal(u, output_dtype(u))
        log_poles, residues = self.modes(self.backends["ssm_modes"] if kernels else "reference")
        weights = log_poles, residues, per_channel(self.skip, channels)
        gates: dict[str, Any] = {"pre_gate": pre_gate, "post_gate": post_gate}
        if step is None:
            return ops.modal_conv(u, *weights, **gates, segments=segments, backend=backend)[0]
        old, counts = step.recall(batch, channels, as_reals(residues).shape[1]), step.counts
        if name := self._step_backend("modal", u, old, *weights, *gates.values()):
            y, new = ops.modal_step(u, *weights, **gates, state=old, counts=counts, backend=name)
            step.keep(new)
            return y
        if residues.is_complex():
            old = as_complex(old)
        y, new = ops.modal_conv(u, *weights, **gates, state=old, backend=backend)
        if counts is not None:
            # `new` has run on over the padding. Absorb the real inputs again, moved to the end.
            x = F.pad(u if pre_gate is None else u * pre_gate, (length, 0))
            _, added = ops.modal_conv(read_runs(x, 2, counts, length), *weights, backend=backend)
            new = decay_over(log_poles, residues, counts, channels) * old + added
        step.keep(as_reals(new))
        return y


class ModalFilter(SumOfModes):
    """Real modes. Each decays by exp(log_decay) per position, so training keeps it stable."""

    def __init__(
        self, rows: int, modes: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        placement = self.placement(device, dtype)
        self.log_decay = nn.Parameter(torch.empty(rows, modes, **placement))
        self.weight = nn.Parameter(torch.empty(rows, modes, **placement))
        self.skip = nn.Parameter(torch.empty(rows, **placement))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Spread the modes' memories from 1 to 10,000 positions."""
        nn.init.uniform_(self.log_decay, math.log(1e-4), 0.0)
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        nn.init.normal_(self.skip)

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        decay = self.log_decay.exp()
        # A mode sums about 1 / decay positions; scaling by decay makes that an average.
        return -decay, self.weight * decay


class DiagonalSSM(SumOfModes):
    """The state-space model x' = A x + u, y = Re(C x), sampled with a learned step per row.

    A = -exp(log_decay) + i * frequency is diagonal, and C is `weight`, stored as real pairs.
    The poles are exp(step * A) and the residues are step * C.
    """

    def __init__(
        self, rows: int, modes: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        placement = self.placement(device, dtype)
        self.log_step = nn.Parameter(torch.empty(rows, **placement))
        self.log_decay = nn.Parameter(torch.empty(rows, modes, **placement))
        self.frequency = nn.Parameter(torch.empty(rows, modes, **placement))
        self.weight = nn.Parameter(torch.empty(rows, modes, 2, **placement))
        self.skip = nn.Parameter(torch.empty(rows, **placement))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """S4D-Lin: A[n] = -1/2 + i * pi * n, with steps from 0.001 to 0.1."""
        n = torch.arange(self.frequency.shape[1], device=self.frequency.device)
        self.log_step.uniform_(math.log(1e-3), math.log(1e-1))
        self.log_decay.fill_(math.log(0.5))
        self.frequency.copy_(n).mul_(math.pi)
        self.weight.normal_(std=math.sqrt(2))  # Twice a unit complex normal: a conjugate pair.
        self.skip.normal_()

    def modes(self, backend: str = "reference") -> tuple[Tensor, Tensor]:
        parameters = self.log_step, self.log_decay, self.frequency, self.weight
        log_poles, residues = ops.ssm_modes(*parameters, backend=backend)
        return torch.view_as_complex(log_poles), torch.view_as_complex(residues)
