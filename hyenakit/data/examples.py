"""Labelled sequences: holding some out, and batching them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset


class Example(NamedTuple):
    ids: np.ndarray
    label: Any


class LabelledBatch(NamedTuple):
    """(batch, length) ids, padded on the right, and (batch,) targets. No mask means no padding."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None

    def target_count(self) -> int:
        return len(self.targets)


def hold_out(
    examples: Sequence[Example], fraction: float, fold: int
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those of the `fold`-th `fraction` of the distinct sequences.

    The shuffle is fixed, so that folds never overlap and every seed is judged on the same rows.
    """
    distinct = sorted({example.ids.tobytes() for example in examples})
    order = np.random.default_rng(0).permutation(len(distinct))
    start, stop = (round(edge * fraction * len(distinct)) for edge in (fold, fold + 1))
    held = {distinct[i] for i in order[start:stop]}
    return (
        [example for example in examples if example.ids.tobytes() not in held],
        [example for example in examples if example.ids.tobytes() in held],
    )


class ExampleBatches(Dataset[LabelledBatch]):
    """Batches of whole examples. Row i of `choices` lists the examples of batch i."""

    def __init__(
        self, sequences: Sequence[np.ndarray], targets: Tensor, choices: Sequence[np.ndarray]
    ) -> None:
        self.sequences, self.targets, self.choices = sequences, targets, choices

    def __len__(self) -> int:
        return len(self.choices)

    def __getitem__(self, index: int) -> LabelledBatch:
        chosen = self.choices[index]
        rows = [torch.from_numpy(self.sequences[i].astype(np.int64)) for i in chosen]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1)
        mask = ids >= 0
        return LabelledBatch(ids.clamp(min=0), self.targets[chosen], None if mask.all() else mask)


def shuffled(count: int, *, batch_size: int, steps: int, seed: int) -> list[np.ndarray]:
    """The examples of each step: all `count` in a random order, again and again."""
    generator, needed = np.random.default_rng(seed), steps * batch_size
    order = np.concatenate([generator.permutation(count) for _ in range(0, needed, count)])
    return np.split(order[:needed], steps)


def in_order(count: int, *, batch_size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(batch_size, count, batch_size))
