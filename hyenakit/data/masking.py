"""Batches in which some tokens are hidden, to be predicted from the rest."""

import numpy as np
import torch
from torch.utils.data import Dataset

from hyenakit.data.batches import NO_TARGET, Batch, Batches

HIDDEN_FRACTION = 0.15


class MaskedBatches(Dataset[Batch]):
    """Hides tokens behind `mask_id`. Which ones depends on the seed and the batch's index alone."""

    def __init__(self, batches: Batches, *, mask_id: int, seed: int) -> None:
        self.batches, self.mask_id, self.seed = batches, mask_id, seed

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        ids, _, segments = self.batches[index]
        # The last word sets this stream apart from the one that chose the windows.
        ranks = np.random.default_rng([self.seed, index, 1]).permutation(ids.numel())
        hidden = torch.from_numpy(ranks < HIDDEN_FRACTION * ids.numel()).view_as(ids)
        targets = ids.masked_fill(~hidden, NO_TARGET)
        return Batch(ids.masked_fill(hidden, self.mask_id), targets, segments)
