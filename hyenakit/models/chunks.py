"""Running a backbone over a long input in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit.layers.checks import check_counts
from hyenakit.layers.padding import put_back, real_first
from hyenakit.layers.streaming import State
from hyenakit.models.backbone import Backbone

TOKENS_IN_A_CHUNK = 2**16
# On a GPU a ragged chunk is several times slower, so a large one leaves its odd end to another.
ROUND, TOKENS_WORTH_A_CUT = 64, 2**13
LOGITS_AT_ONCE = 2**25
POOLS = ("mean", "last")

Ids = Tensor | np.ndarray
"""An array may be memory-mapped: it goes to the device a chunk at a time."""


def as_tensor(ids: Ids, device: torch.device | None = None) -> Tensor:
    return ids if isinstance(ids, Tensor) else torch.as_tensor(ids.astype(np.int64), device=device)


def default_chunk(batch: int) -> int:
    return max(1, TOKENS_IN_A_CHUNK // max(batch, 1))


def row_groups(ids: Tensor) -> list[slice]:
    """Runs of rows that fill a chunk. Whole rows are cheaper than a state that grows."""
    rows = max(1, TOKENS_IN_A_CHUNK // max(ids.shape[1], 1))
    return [slice(start, start + rows) for start in range(0, max(len(ids), 1), rows)]


def features(
    backbone: Backbone, ids: Ids, mask: Tensor | None = None, chunk: int | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's positions, and their (batch, chunk, d_model) features.

    A backbone that cannot stream has one chunk.
    """
    batch, length = ids.shape
    if chunk is not None:
        check_counts(chunk=chunk)
    chunk = chunk or default_chunk(batch)
    if length <= chunk or not backbone.streams:
        ids = as_tensor(ids, backbone.embedding.weight.device)
        yield slice(0, length), whole(backbone, ids, mask)
        return
    state = backbone.init_state(batch, length)
    for positions, x, _ in advancing(backbone, ids, mask, state, chunk):
        yield positions, x


def advancing(
    backbone: Backbone, ids: Ids, mask: Tensor | None, state: State, chunk: int
) -> Iterator[tuple[slice, Tensor, State]]:
    (batch, length), device = ids.shape, backbone.embedding.weight.device
    starts = list(range(0, max(length, 1), chunk))
    rest = length - starts[-1]
    if (
        device.type == "cuda"
        and rest > ROUND
        and rest % ROUND
        and batch * rest >= TOKENS_WORTH_A_CUT
    ):
        starts.append(length - rest % ROUND)
    for here in starmap(slice, pairwise([*starts, length])):
        part = as_tensor(ids[:, here], device)
        x, state = backbone.advance(part, state, mask=None if mask is None else mask[:, here])
        yield here, x, state


def whole(backbone: Backbone, ids: Tensor, mask: Tensor | None) -> Tensor:
    """The features from one forward pass."""
    if mask is None or not backbone.causal:
        return backbone(ids, mask=mask)
    # Padding at the end reaches no causal mixer, so they need not know of it.
    return put_back(backbone(real_first(ids, mask)), mask)


def log_probabilities(head: nn.Module, vocab_size: int, x: Tensor, targets: Tensor) -> Tensor:
    """Of each of (batch, length) targets, without holding all their logits at once."""
    rows = max(1, LOGITS_AT_ONCE // vocab_size)
    pieces = zip(x.flatten(0, 1).split(rows), targets.flatten().split(rows), strict=True)
    losses = [F.cross_entropy(head(h).float(), t, reduction="none") for h, t in pieces]
    return -torch.cat(losses).view_as(targets)


def pooled(pieces: Iterable[tuple[slice, Tensor]], mask: Tensor | None, pool: str) -> Tensor:
    """The float32 mean of each row's real features, or the last of them.

    Padding holds zeros, and a row of nothing else gives zeros.
    """
    if pool not in POOLS:
        raise ValueError(f"pool must be None, 'mean' or 'last', got {pool!r}")
    kept, seen = torch.zeros(()), torch.zeros((), dtype=torch.int64)
    for here, x in pieces:
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask[:, here]
        counts = real.sum(1, keepdim=True)
        if pool == "mean":
            kept = kept + x.sum(1, dtype=torch.float32)
        else:
            last = real & (real.cumsum(1) == counts)
            kept = torch.where(counts > 0, (x * last[..., None]).sum(1).float(), kept)
        seen = seen + counts
    return kept / seen.clamp(min=1) if pool == "mean" else kept
