"""The forward kernels of `attention`: out = softmax(scale * q @ k.T + bias) @ v.

A program holds ROWS queries and walks along the keys that they see, STEP at a time. For each query
it keeps in registers the highest score so far, and two sums that are relative to that peak:

    total = sum_j exp2(score_j - peak)        mixed = sum_j exp2(score_j - peak) * v_j

`forward` writes mixed / total once. Tensor cores bound it for wide heads, the exponential for
narrow ones, and memory for short sequences.

A few queries against many keys would leave the card idle, so `partial_sums` shares the keys among
several programs and `merge` adds up their sums. Memory bounds that. Its rows are the queries of
all the heads that share a key head, so the cache is read once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.attention import softmax, tiles, visibility
from hyenakit.ops.attention.softmax import LOWEST, Scoring, Statistics
from hyenakit.ops.attention.tiles import Heads
from hyenakit.ops.attention.visibility import ALIGNMENT, Limits, Sight, Sizes

_MERGED_AT_ONCE = tl.constexpr(16)


class Partials(NamedTuple):
    """Each share's float32 sums: (batch, heads, queries, shares), and `mixed` has a width too."""

    peaks: Tensor
    totals: Tensor
    mixed: Tensor


@triton.jit
def _attend(
    q: tl.tuple,
    k: Heads,
    v: Heads,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    scoring: Scoring,
    sizes: Sizes,
    sight: Sight,
    rows: tl.tuple,
    keys: tl.tuple,
    STEP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tuple:
    """The peak, total and mixed values of `rows` (sample, head, query) over a range of `keys`."""
    ROWS: tl.constexpr = q[0].shape[0]
    sample, head, query = rows
    kv_head, first, stop, end = keys
    peak, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tiles.zeros(ROWS, VALUE_DIM)
    for start in range(first, stop, STEP):
        place = sample, kv_head, start, end
        cells = sample, head, query, start + tl.arange(0, STEP)[None, :]
        k_tile = tiles.stream(k, k_descriptor, place, STEP, DIM)
        scores, factor = softmax.scores(q, k_tile, cells, start, sight, scoring, sizes)

        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, fade = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        if scoring.seed is not None:
            weights = tl.where(softmax.kept(cells, scoring, sizes), weights, 0.0)
        mixed = tiles.add_weighted(
            tiles.scaled(mixed, fade[:, None]),
            weights.to(q[0].dtype),
            tiles.stream(v, v_descriptor, place, STEP, VALUE_DIM),
        )
    return peak, total, mixed


@triton.jit(do_not_specialize=Sizes._fields)
def forward(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    statistics: Statistics,
    scoring: Scoring,
    limits: Limits,
    heads: int,
    queries: int,
    keys: int,
    behind: int,
    ahead: int,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sizes = Sizes(heads, queries, keys, behind, ahead)
    place = tiles.own_place(heads, queries, ROWS, LAST_FIRST=True)
    sample, head, start, _ = place
    q_tile = tiles.load(q, place, ROWS, DIM)
    end, block = visibility.filled(limits, sizes, sample), visibility.block(start, queries, ROWS)
    sight = visibility.of_queries(block, limits, sizes, sample, end)

    query = block[0]
    rows, seen = (sample, head, query[:, None]), (head // GROUP, sight.start, sight.stop, end)
    peak, total, mixed = _attend(
        q_tile, k, v, k_descriptor, v_descriptor, scoring, sizes, sight, rows, seen,
        STEP, DIM, VALUE_DIM,
    )  # fmt: skip

    slots = softmax.slots(place, heads, ROWS)
    softmax.save(statistics, slots, peak, tl.where(query < queries, total, 0.0))
    tiles.store(out, place, tiles.scaled(mixed, softmax.norm(total, scoring)[:, None]), VALUE_DIM)


@triton.jit(do_not_specialize=[*Sizes._fields, "shares"])
def partial_sums(
    q: Heads,
    k: Heads,
    v: Heads,
    partials: Partials,
    scoring: Scoring,
    limits: Limits,
    heads: int,
    queries: int,
    keys: int,
    behind: int,
    ahead: int,
    shares: int,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sizes = Sizes(heads, queries, keys, behind, ahead)
    sample, lane, start, _ = tiles.own_place(heads // GROUP * shares, queries * GROUP, ROWS)
    kv_head, share = lane % (heads // GROUP), lane // (heads // GROUP)
    packed, first, last = visibility.block(start, queries * GROUP, ROWS)
    query, head = packed // GROUP, kv_head * GROUP + packed % GROUP
    real = query < queries
    q_tile = tiles.gather((tiles.row_address(q, sample, head, query)[:, None], real[:, None]), DIM)
    end = visibility.filled(limits, sizes, sample)
    block = query, first // GROUP, last // GROUP
    sight = visibility.of_queries(block, limits, sizes, sample, end)

    # What is shared out is what these rows see, so a part-filled cache keeps every program busy.
    length = tl.cdiv(tl.maximum(sight.stop - sight.start, 0), shares * STEP) * STEP
    first = sight.start + share * length
    rows = sample, head[:, None], query[:, None]
    seen = kv_head, first, tl.minimum(first + length, sight.stop), end
    peak, total, mixed = _attend(
        q_tile, k, v, None, None, scoring, sizes, sight, rows, seen, STEP, DIM, VALUE_DIM
    )

    index = ((sample * heads + head).to(tl.int64) * queries + query) * shares + share
    tl.store(partials.peaks + index, peak, mask=real)
    tl.store(partials.totals + index, total, mask=real)
    tiles.scatter((partials.mixed + index[:, None] * VALUE_DIM, real[:, None]), mixed, VALUE_DIM)


@triton.jit(do_not_specialize=["heads", "queries", "shares"])
def merge(
    partials: Partials,
    out: Heads,
    statistics: Statistics,
    scoring: Scoring,
    heads: int,
    queries: int,
    shares: int,
    VALUE_DIM: tl.constexpr,
) -> None:
    """One program for each query of each head."""
    sample, head, query, _ = tiles.own_place(heads, queries, 1)
    columns = tl.arange(0, triton.next_power_of_2(VALUE_DIM))
    peak, total = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    mixed = tl.zeros(columns.shape, tl.float32)
    for start in range(0, shares, _MERGED_AT_ONCE):
        share = start + tl.arange(0, _MERGED_AT_ONCE)
        index, real = tl.program_id(0).to(tl.int64) * shares + share, share < shares
        peaks = tl.load(partials.peaks + index, mask=real, other=LOWEST)
        totals = tl.load(partials.totals + index, mask=real, other=0.0)
        addresses = partials.mixed + index[:, None] * VALUE_DIM + columns[None, :]
        parts = tl.load(addresses, mask=real[:, None] & (columns < VALUE_DIM)[None, :], other=0.0)

        higher = tl.maximum(peak, tl.max(peaks))
        weights, fade = tl.exp2(peaks - higher), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights * totals)
        mixed = mixed * fade + tl.sum(weights[:, None] * parts, 0)

    # The last query also fills the spare slots after it.
    first, after, _ = softmax.slots((sample, head, query, queries), heads, ALIGNMENT)
    owned = tl.where(query == queries - 1, -(query % ALIGNMENT) + ALIGNMENT, 1)
    softmax.save(statistics, (first, after, after < owned), peak, tl.where(after == 0, total, 0.0))
    mixed *= softmax.norm(total, scoring)
    address = tiles.row_address(out, sample, head, query) + columns
    tl.store(address, mixed.to(out.data.dtype.element_ty), mask=columns < VALUE_DIM)
