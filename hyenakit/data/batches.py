"""Tokens to batches of (inputs, targets): int64, (batch, length), targets one token ahead."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

Batch = tuple[Tensor, Tensor]


class RandomBatches(Dataset[Batch]):
    """One batch of random windows per step. It depends on the seed and the step alone."""

    def __init__(
        self, tokens: Tensor, *, length: int, batch_size: int, steps: int, seed: int
    ) -> None:
        self.windows = tokens.unfold(0, length + 1, 1)
        self.batch_size, self.steps, self.seed = batch_size, steps, seed

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        if not 0 <= step < self.steps:
            raise IndexError(f"step {step} is outside a run of {self.steps}")
        generator = np.random.default_rng([self.seed, step])
        starts = generator.integers(len(self.windows), size=self.batch_size)
        return _shift(self.windows[torch.from_numpy(starts)])


class SequentialBatches(Dataset[Batch]):
    """Consecutive windows, in which every token but the first is a target exactly once."""

    def __init__(self, tokens: Tensor, *, length: int, batch_size: int) -> None:
        covered = (len(tokens) - 1) // length * length
        self.batches: list[Tensor] = []
        if covered:
            self.batches += tokens.unfold(0, length + 1, length).split(batch_size)
        if len(tokens) - covered > 1:
            self.batches.append(tokens[None, covered:])

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return _shift(self.batches[index])


def _shift(windows: Tensor) -> Batch:
    return windows[:, :-1].long().contiguous(), windows[:, 1:].long().contiguous()
