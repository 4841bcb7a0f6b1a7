"""Running a backbone over a long input in bounded memory.

Throughout, `layer` is that of `embed`: the block whose residual stream to give, or None.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, pairwise, starmap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from hyenakit.layers.checks import check_counts
from hyenakit.layers.padding import is_readable, is_vmapped, put_back, real_first
from hyenakit.layers.state import State, is_foreign

if TYPE_CHECKING:
    from hyenakit.models import Backbone, Stack

TOKENS_IN_A_CHUNK = 2**16
LOGITS_AT_ONCE = 2**25
STATE_BYTES = 2**30  # The most that all blocks keep at once, if one at a time would take less.
POOLS = ("mean", "last", "max")

Ids = Tensor | np.ndarray
"""An array may be memory-mapped: it goes to the device a chunk at a time."""
Pieces = Iterable[tuple[slice, Tensor]]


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
        restarts = _after_gaps(mask) if mask is not None and _after_gaps(mask).any() else None
        if restarts is None or not is_foreign(backbone.init_state(batch, 1, **_up_to(layer))):
            pieces = _cut(backbone, ids, chunk, restarts)
            *earlier, last = _stages(backbone, batch, length, layer)
            for stack in earlier:
                pieces = _drained(deque(_through(stack, pieces, ids, mask, 0, restarts)))
            up_to = 0 if earlier and layer is not None else layer
            yield from _through(last, pieces, ids, mask, up_to, restarts)
            return
    yield slice(0, length), whole(backbone, as_tensor(ids, device_of(backbone)), mask, layer)


def advancing(
    backbone: "Backbone", ids: Ids, mask: Tensor | None, state: State, chunk: int
) -> Iterator[tuple[slice, Tensor, State]]:
    """Each chunk's positions, features and state."""
    for here, part in _cut(backbone, ids, chunk):
        x, state = backbone.advance(part, state, mask=None if mask is None else mask[:, here])
        yield here, x, state


def _stages(backbone: "Backbone", batch: int, length: int, layer: int | None) -> list["Stack"]:
    """What reads the whole sequence in turn: the backbone, or each block if that saves memory.

    The arithmetic is the same. Block by block holds one block's state, and the residual stream.
    """
    stacks = backbone._one_by_one(layer)
    sizes = [size_of(stack.init_state(batch, length)) for stack in stacks]
    if sum(sizes) <= STATE_BYTES:
        return [backbone]
    stream = batch * length * backbone.d_model * next(backbone.parameters()).itemsize
    return stacks if max(sizes) + stream < sum(sizes) else [backbone]


def size_of(state: State) -> int:
    return sum(x.nbytes for x in tree_leaves(state) if isinstance(x, Tensor))


def _through(
    stack: "Stack",
    pieces: Pieces,
    ids: Ids,
    mask: Tensor | None,
    layer: int | None,
    restarts: Tensor | None,
) -> Pieces:
    """Each piece's features, from a new state. A row starts afresh where `restarts` is True."""
    state = stack.init_state(len(ids), ids.shape[1], **_up_to(layer))
    for here, x in pieces:
        if restarts is not None and restarts[:, here.start].any():
            state = state.reset(restarts[:, here.start])
        real = None if mask is None else mask[:, here]
        x, state = stack.advance(x, state, mask=real, **_up_to(layer))
        yield here, x


def _drained(pieces: deque[tuple[slice, Tensor]]) -> Pieces:
    """Let go of each piece once it is taken, so that the next block's can have its memory."""
    while pieces:
        yield pieces.popleft()


def _cut(backbone: "Backbone", ids: Ids, chunk: int, restarts: Tensor | None = None) -> Pieces:
    """Each chunk's positions and ids. One starts wherever a row restarts."""
    length = ids.shape[1]
    device = ids.device if isinstance(ids, Tensor) else device_of(backbone)
    starts = range(0, max(length, 1), chunk)
    afresh = [] if restarts is None else restarts.any(0).nonzero()[:, 0].tolist()
    for here in starmap(slice, pairwise([*sorted({*starts, *afresh}), length])):
        yield here, as_tensor(ids[:, here], device)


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
        raise ValueError(f"pool must be 'mean', 'last' or 'max', got {pool!r}")


def pooled(pieces: Pieces, mask: Tensor | None, pool: str) -> Tensor:
    """The float32 mean of each row's real features, the last of them, or each one's greatest.

    Padding holds zeros, and a row of nothing else gives zeros.
    """
    check_pool(pool)
    if pool == "max":
        peaks = (_peak(x, None if mask is None else mask[:, here]) for here, x in pieces)
        peak = reduce(torch.maximum, peaks).float()
        return peak.masked_fill(peak.isneginf(), 0)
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


def _peak(x: Tensor, real: Tensor | None) -> Tensor:
    if not x.shape[1]:
        return x.sum(1) - torch.inf
    return (x if real is None else x.masked_fill(~real[..., None], -torch.inf)).amax(1)
