"""Choosing the next token from its logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hyenakit import ops
from hyenakit.layers.checks import check_counts

Sample = Callable[[Tensor], Tensor]

_MOST_TOKENS_AHEAD, _MOST_NOISE_AHEAD = 64, 2**22
_ALIGNMENT = 4  # In numbers. Noise that starts on 16 bytes is served by one compiled kernel.


@dataclass(frozen=True)
class Sampler:
    """Draws from softmax(logits / temperature), cut to `top_k` tokens and then to mass `top_p`.

    It never waits for the GPU. A row whose logits give no distribution, as with a NaN, draws -1.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None
    vocab_size: int | None = None  # Any later logits are padding.
    allowed: Tensor | None = None  # The only ids to draw from, on the device of the logits.

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, got {self.temperature}")
        if self.top_k is not None:
            check_counts(top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")

    def __call__(self, logits: Tensor) -> Tensor:
        """(batch, vocab_size) logits to (batch, 1) ids."""
        return self._draw(logits, lambda like: self._noise(like, 1)[0])

    def _noise(self, like: Tensor, tokens: int) -> list[Tensor]:
        size = like.numel()
        room = size if tokens == 1 else size + -size % _ALIGNMENT
        noise = like.new_empty(tokens, room, dtype=torch.float32)
        return list(
            noise.exponential_(generator=self.generator)[:, :size].view(tokens, *like.shape)
        )

    def _draw(self, logits: Tensor, noise_like: Callable[[Tensor], Tensor]) -> Tensor:
        ids, noise = None, None
        if self.allowed is None:
            logits = logits[:, : self.vocab_size]
        else:
            logits, ids = logits[:, self.allowed], self.allowed.expand(len(logits), -1)
        if self.temperature >= torch.finfo(torch.float32).tiny:
            if self.top_k is not None:
                logits, best = logits.topk(min(self.top_k, logits.shape[1]))
                ids = best if ids is None else ids.gather(1, best)
            noise = noise_like(logits)
        drawn = ops.draw(logits.detach(), noise, self.temperature, self.top_p)
        return drawn if ids is None else ids.gather(1, drawn.clamp(min=0)).where(drawn >= 0, drawn)


def in_bulk(sample: Sample) -> Sample:
    """`sample` for one text. A `Sampler` then draws the noise of many tokens in one launch."""
    if type(sample) is not Sampler:
        return sample
    stock: list[Tensor] = []

    def noise_like(logits: Tensor) -> Tensor:
        if not stock:
            tokens = _MOST_NOISE_AHEAD // max(logits.numel(), 1)
            stock.extend(sample._noise(logits, min(tokens + 1, _MOST_TOKENS_AHEAD)))
        return stock.pop()

    return partial(sample._draw, noise_like=noise_like)
