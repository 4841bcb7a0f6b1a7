"""One residual block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers import fused_step
from hyenakit.layers.feed_forward import MLP, Gated
from hyenakit.layers.planned import on_kernels, planned
from hyenakit.layers.schedule import is_scheduled
from hyenakit.layers.state import State, parts_of
from hyenakit.layers.streaming import Carry, Step
from hyenakit.models.config import Config
from hyenakit.models.norms import NORMS, as_operand
from hyenakit.ops.runtime.precision import output_dtype
from hyenakit.ops.steps.operands import Norm

Pending = tuple[Tensor, Tensor | None]
"""The residual stream, and a branch that has yet to be added to it."""


class Block(nn.Module):
    """A mixer along the length, then a feed-forward layer, each on a normalised residual branch.

    It takes the mixer's `mask` or `segments`, and to stream, a `carry` with the mixer's state.
    """

    def __init__(self, config: Config, mixer: nn.Module, ffn: nn.Module) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.mixer_norm = make_norm(config)
        self.mixer: Any = mixer
        self.ffn_norm = make_norm(config)
        self.ffn: Any = ffn

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return plus(*self.open_ended(x, None, **options))

    @planned
    def open_ended(
        self, x: Tensor, branch: Tensor | None, carry: Carry | None = None, **options: Tensor
    ) -> Pending:
        """From x + branch to another such pair. The norm that follows adds it up for free."""
        if carry is None or x.shape[1] == 1 or not is_scheduled():
            return self._branches(x, branch, carry, **options)
        parts = parts_of(carry.before)
        x, branch, *kept = self._chunk(x, branch, [*parts], [*parts.values()], **options)
        carry.after = State(dict(zip(parts, kept, strict=True)))
        return x, branch

    @planned
    def _chunk(
        self, x: Tensor, branch: Any, names: list[str], parts: list[Tensor], **options: Tensor
    ) -> tuple[Any, ...]:
        """With the state as tensors in and out, which is what a plan takes."""
        carry = Carry(State(dict(zip(names, parts, strict=True))))
        return *self._branches(x, branch, carry, **options), *(carry.after[n] for n in names)

    def _branches(
        self, x: Tensor, branch: Tensor | None, carry: Carry | None, **options: Tensor
    ) -> Pending:
        norms = None if carry is None or options else self._norms_to_fold_in(x, carry)
        if carry is not None and norms and hasattr(self.mixer, "_added"):
            step = Step(self.mixer, carry.before, x.device, None)
            x, h = self.mixer._added(plus(x, branch), norms[0], step), None
            carry.after = step.state()
        else:
            h, x = add_norm(x, branch, self.mixer_norm, self.mixer, output_dtype(x))
            if carry is None:
                h = self.mixer(h, **options)
            else:
                h, carry.after = self.mixer.advance(h, carry.before, **options)
            h = self._dropped(h)
        if norms:
            return self.ffn._added(plus(x, h), norms[1]), None
        h, x = add_norm(x, h, self.ffn_norm, self.ffn, output_dtype(x))
        return x, self._dropped(self.ffn(h))

    def _norms_to_fold_in(self, x: Tensor, carry: Carry) -> tuple[Norm, Norm] | None:
        """The two norms, if this call is one for `fused_step`."""
        if (self.dropout and self.training) or not isinstance(self.ffn, Gated | MLP):
            return None
        if not fused_step.fuses(self, self.ffn, x, carry.before):
            return None
        first, second = as_operand(self.mixer_norm), as_operand(self.ffn_norm)
        return first and second and (first, second)

    def _dropped(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout) if self.dropout and self.training else branch


def make_norm(config: Config) -> nn.Module:
    return NORMS[config.norm](config.d_model, eps=config.norm_eps)


def plus(x: Tensor, branch: Tensor | None) -> Tensor:
    return x if branch is None else x + branch


def add_norm(
    x: Tensor, branch: Tensor | None, norm: Any, layer: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm of x + branch, and that sum. Beside a `layer` on kernels they take one pass.

    The norm then has `dtype`, to which the layer would round it anyway.
    """
    if (plain := as_operand(norm)) and plain.kind != "layer" and on_kernels(layer, x):
        outside, backend = plain.kind == "rms_outside", layer.backends["add_norm"]
        return ops.add_norm(x, branch, plain.weight, plain.eps, dtype, outside, backend=backend)
    x = plus(x, branch)
    return norm(x), x
