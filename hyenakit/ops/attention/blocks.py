"""Attention over one block of queries at a time, so that no (queries, keys) tensor ever exists.

Each block builds its own mask, visits only the keys that `causal` and `window` leave it, and is
recomputed in the backward pass rather than saved.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hyenakit.ops.runtime.checks import PADDING
from hyenakit.ops.runtime.precision import working_dtype
from hyenakit.ops.runtime.tracing import untraceable
from hyenakit.ops.runtime.triton_support import transformed

BLOCK = 256
_MASK_ALIGNMENT = 16  # On CUDA, SDPA makes a padded copy of a mask whose rows are ragged.

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Attention of q, k and v under an additive (batch, heads, queries, keys) mask that broadcasts."""


def attend_in_blocks(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: int | None = None,
    bias: Tensor | None = None,
    segments: Tensor | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Run `kernel` on each block, in the dtype of q. Its mask leaves every query some key."""
    untraceable()  # Recomputing a block restores the random state, which a trace does not see.
    queries, keys = q.shape[1], k.shape[1]
    key_at = torch.arange(keys, device=q.device)[None]
    query_at = torch.arange(-queries, 0, device=q.device)[None]
    key_document = torch.zeros_like(key_at) if segments is None else _number_documents(segments)
    if key_lengths is None:
        query_at = query_at + keys
    else:
        end = key_lengths.long().clamp(0, keys)[:, None]
        query_at, unfilled = query_at + end, key_at >= end
        key_document = torch.where(unfilled, PADDING, key_document)
        k, v = (x.masked_fill(unfilled[..., None, None], 0) for x in (k, v))  # 0 * NaN is NaN.
    if segments is None or keys == 0:
        query_document = torch.zeros_like(query_at)
    else:
        query_document = key_document.take_along_dim(query_at.clamp(min=0), dim=1)
        query_document = torch.where(query_at < 0, PADDING, query_document)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rows: slice, columns: slice
    ) -> Tensor:
        i, j = query_at[:, None, rows, None], key_at[:, None, None, columns]
        document = key_document[:, None, None, columns]
        visible = (query_document[:, None, rows, None] == document) & (document != PADDING)
        if causal:
            visible = visible & (j <= i)
        if window is not None:
            visible = visible & (j > i - window) & (j < i + window)
        mask, blind = _additive_mask(visible, bias, q.dtype)
        out = kernel(q, k.to(q.dtype), v.to(q.dtype), mask)
        return out.masked_fill(blind.transpose(1, 2), 0)

    def reach(rows: slice) -> slice:
        """A range, never empty, that holds every key that these queries can see."""
        first, last = rows.start + keys - queries, rows.stop - 1 + keys - queries
        start = 0 if window is None or key_lengths is not None else first - window + 1
        stop = last + 1 if causal else keys if window is None else last + window
        start, stop = max(start, 0), max(stop, 1)
        return slice(start - start % _MASK_ALIGNMENT, stop + -stop % _MASK_ALIGNMENT)

    if queries <= BLOCK:
        rows = slice(0, queries)
        columns = reach(rows)
        return attend(q, k[:, columns], v[:, columns], _columns(bias, columns), rows, columns)

    # The gradients of k and v are sums over blocks, too long for half precision.
    k, v = k.to(working_dtype(k)), v.to(working_dtype(v))
    q_blocks = q.split(BLOCK, dim=1)
    biases = [bias] * len(q_blocks) if bias is None or bias.shape[2] == 1 else bias.split(BLOCK, 2)
    outs = []
    for n, (q_block, bias_block) in enumerate(zip(q_blocks, biases, strict=True)):
        rows = slice(n * BLOCK, n * BLOCK + q_block.shape[1])
        columns = reach(rows)
        block = q_block, k[:, columns], v[:, columns], _columns(bias_block, columns)
        if transformed():  # torch.func takes no checkpoint.
            outs.append(attend(*block, rows, columns))
        else:
            outs.append(checkpoint(attend, *block, rows, columns, use_reentrant=False))
    return torch.cat(outs, dim=1)


def _number_documents(segments: Tensor) -> Tensor:
    """Give each run its own number, so that two runs of one value stay apart."""
    runs = (segments != segments.roll(1, dims=1)).cumsum(dim=1)
    return torch.where(segments.long() == PADDING, PADDING, runs)


def _columns(bias: Tensor | None, columns: slice) -> Tensor | None:
    return bias if bias is None or bias.shape[3] == 1 else bias[..., columns]


def _additive_mask(
    visible: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Merge `visible` and `bias` into one mask, and say which queries see no key.

    Those are shown every key instead, since a softmax over none is NaN.
    """
    shown = visible.new_zeros((), dtype=dtype)
    if bias is not None and bias.dtype == torch.bool:
        visible = visible & bias
    elif bias is not None:
        visible = visible & ~(bias <= torch.finfo(bias.dtype).min)
        shown = bias.to(dtype)
    blind = ~visible.any(dim=-1, keepdim=True)
    hidden = torch.full_like(blind, -math.inf, dtype=dtype).masked_fill(blind, 0)
    return torch.where(visible, shown, hidden), blind
