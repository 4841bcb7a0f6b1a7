"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hyenakit.layers.checks import check_counts


@dataclass(frozen=True)
class Sampler:
    """Draws from softmax(logits / temperature), cut to `top_k` tokens and then to mass `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None
    vocab_size: int | None = None  # Any later logits are padding.

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and 0 or more, got {self.temperature}")
        if self.top_k is not None:
            check_counts(top_k=self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")

    def __call__(self, logits: Tensor) -> Tensor:
        """(batch, vocab_size) logits to (batch, 1) ids."""
        logits = logits[:, : self.vocab_size]
        if self.temperature < torch.finfo(torch.float32).tiny:
            return logits.argmax(dim=-1, keepdim=True)
        logits = (logits.float() - logits.amax(dim=-1, keepdim=True)) / self.temperature
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(dim=-1), 1, generator=self.generator)
        logits, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        shares = logits.softmax(dim=-1)
        if self.top_p is not None:
            shares = shares.masked_fill(shares.cumsum(dim=-1) - shares >= self.top_p, 0)
        return ids.gather(1, torch.multinomial(shares, 1, generator=self.generator))
