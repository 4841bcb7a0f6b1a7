"""One residual block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.layers.planned import PLAIN_TENSORS, is_untouched, on_kernels, planned
from hyenakit.layers.streaming import Carry
from hyenakit.models.config import Config
from hyenakit.models.norms import NORMS
from hyenakit.ops.runtime.precision import output_dtype

Pending = tuple[Tensor, Tensor]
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
        self.ffn = ffn

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return plus(*self.open_ended(x, None, **options))

    @planned
    def open_ended(
        self, x: Tensor, branch: Tensor | None, carry: Carry | None = None, **options: Tensor
    ) -> Pending:
        """From x + branch to another such pair. The norm that follows adds it up for free."""
        h, x = add_norm(x, branch, self.mixer_norm, self.mixer, output_dtype(x))
        if carry is None:
            h = self.mixer(h, **options)
        else:
            h, carry.after = self.mixer.advance(h, carry.before, **options)
        h, x = add_norm(x, self._dropped(h), self.ffn_norm, self.ffn, output_dtype(x))
        return x, self._dropped(self.ffn(h))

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
    plain = type(norm) is nn.RMSNorm and is_untouched(norm) and type(norm.weight) in PLAIN_TENSORS
    if plain and norm.eps is not None and on_kernels(layer, x):
        backend = layer.backends["add_norm"]
        return ops.add_norm(x, branch, norm.weight, norm.eps, dtype, backend=backend)
    x = plus(x, branch)
    return norm(x), x
