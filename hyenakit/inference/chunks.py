"""Running a backbone over a long input in bounded memory.

Throughout, `layer` is that of `embed`: the block whose residual stream to give, or None.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise, starmap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit.layers.checks import check_counts
from hyenakit.layers.padding import is_readable, is_vmapped, put_back, real_first
from hyenakit.layers.state import State, is_foreign

if TYPE_CHECKING:
    from hyenakit.models import Backbone

TOKENS_IN_A_CHUNK = 2**16
# On a GPU a ragged chunk is several times slower, so a large one leaves its odd end to another.
ROUND, TOKENS_WORTH_A_CUT = 64, 2**13
LOGITS_AT_ONCE = 2**25
POOLS = ("mean", "last")

Ids = Tensor | np.ndarray
"""An array may be memory-mapped: it goes to the device a chunk at a time."""


def as_tensor(ids: Ids, device: torch.device | None = None) -> Tensor:
    return ids if isinstance(ids, Tensor) else torch.as_tensor(ids.astype(np.int64), device=device)


def device_of(model: nn.Module) -> torch.device:
    """Where inputs go. Offloaded weights wait on the meta device, and their hooks move inputs."""
    devices = (x.device for x in chain(model.parameters(), model.buffers()) if not x.is_meta)
    return next(devices, torch.device("cpu"))


def default_chunk(batch: int) -> int:
    return max(1, TOKENS_IN_A_CHUNK // max(batch, 1))


def row_groups(ids: Tensor) -> list[slice]:
    """Runs of rows that fill a chunk. Whole rows are cheaper than a state that grows."""
    rows = max(1, TOKENS_IN_A_CHUNK // max(ids.shape[1], 1))
    return [slice(start, start + rows) for start in range(0, max(len(ids), 1), rows)]


def features(
    backbone: "Backbone",
    ids: Ids,
    mask: Tensor | None = None,
    chunk: int | None = None,
    layer: int | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's positions, and the (batch, chunk, d_model) features that `forward` gives there.

    There is one chunk if the backbone cannot stream, or cannot start afresh after a gap.
    """
    batch, length = ids.shape
    if chunk is not None:
        check_counts(chunk=chunk)
    chunk = chunk or default_chunk(batch)
    if length > chunk and backbone.streams:
        state = backbone.init_state(batch, length, **_up_to(layer))
        restarts = _after_gaps(mask) if mask is not None and _after_gaps(mask).any() else None
        if restarts is None or not is_foreign(state):
            for here, x, _ in advancing(backbone, ids, mask, state, chunk, layer, restarts):
                yield here, x
            return
    yield slice(0, length), whole(backbone, as_tensor(ids, device_of(backbone)), mask, layer)


def advancing(
    backbone: "Backbone",
    ids: Ids,
    mask: Tensor | None,
    state: State,
    chunk: int,
    layer: int | None = None,
    restarts: Tensor | None = None,
) -> Iterator[tuple[slice, Tensor, State]]:
    """Each chunk's positions, features and state. A row starts afresh where `restarts` is True."""
    batch, length = ids.shape
    device = ids.device if isinstance(ids, Tensor) else device_of(backbone)
    starts = list(range(0, max(length, 1), chunk))
    rest = length - starts[-1]
    if (
        device.type == "cuda"
        and rest > ROUND
        and rest % ROUND
        and batch * rest >= TOKENS_WORTH_A_CUT
    ):
        starts.append(length - rest % ROUND)
    afresh = set() if restarts is None else set(restarts.any(0).nonzero()[:, 0].tolist())
    for here in starmap(slice, pairwise([*sorted({*starts, *afresh}), length])):
        if restarts is not None and here.start in afresh:
            state = state.reset(restarts[:, here.start])
        part, real = as_tensor(ids[:, here], device), None if mask is None else mask[:, here]
        x, state = backbone.advance(part, state, mask=real, **_up_to(layer))
        yield here, x, state


def whole(
    backbone: "Backbone", ids: Tensor, mask: Tensor | None, layer: int | None = None
) -> Tensor:
    """The features from one forward pass."""
    if mask is None or not backbone.causal or is_vmapped(mask) or _has_gaps(mask):
        return backbone(ids, mask=mask, **_up_to(layer))
    # Padding at the end reaches no causal mixer, so they need not know of it.
    return put_back(backbone(real_first(ids, mask), **_up_to(layer)), mask)


def _up_to(layer: int | None) -> dict[str, Any]:
    """A user's subclass of `Backbone` need not know this keyword."""
    return {} if layer is None else {"layer": layer}


def _after_gaps(mask: Tensor) -> Tensor:
    """Where a document starts that is not its row's first."""
    starts = mask & ~F.pad(mask, (1, 0))[:, :-1]
    return starts & (starts.cumsum(1) > 1)


def _has_gaps(mask: Tensor) -> bool:
    gaps = _after_gaps(mask).any()
    if is_readable(gaps):
        return bool(gaps)
    torch._assert_async(~gaps, "in a compiled or a CUDA graph, mask may have no gap")
    return False


def log_probabilities(head: nn.Module, vocab_size: int, x: Tensor, targets: Tensor) -> Tensor:
    """Of each of (batch, length) targets, without holding all their logits at once."""
    rows = max(1, LOGITS_AT_ONCE // vocab_size)
    pieces = zip(x.flatten(0, 1).split(rows), targets.flatten().split(rows), strict=True)
    losses = [F.cross_entropy(head(h).float(), t, reduction="none") for h, t in pieces]
    return -torch.cat(losses).view_as(targets)


def check_pool(pool: str) -> None:
    if pool not in POOLS:
        raise ValueError(f"pool must be 'mean' or 'last', got {pool!r}")


def pooled(pieces: Iterable[tuple[slice, Tensor]], mask: Tensor | None, pool: str) -> Tensor:
    """The float32 mean of each row's real features, or the last of them.

    Padding holds zeros, and a row of nothing else gives zeros.
    """
    check_pool(pool)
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
