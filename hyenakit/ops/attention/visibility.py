"""Which keys a query sees, and which queries see a key.

Causality, a window, documents and a part-filled cache each leave a query one run of keys, and a
key one run of queries. So a block's whole mask is two bounds for each of its rows. A kernel visits
only the steps that some row sees, and masks only those that not every row sees in full.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hyenakit.ops.attention import tunings

ALIGNMENT = tl.constexpr(tunings.ROW_ALIGNMENT)


class Sizes(NamedTuple):
    """A query sees at most `behind` keys before its own position, and `ahead` keys after it."""

    heads: int
    queries: int
    keys: int
    behind: int
    ahead: int


class Limits(NamedTuple):
    """The bounds that are data. Code for those that are None is compiled out."""

    key_lengths: Tensor | None  # (batch,)
    document_starts: Tensor | None  # (batch, keys): where each position's document starts,
    document_ends: Tensor | None  # and where it ends, which for padding is 0.


class Sight(NamedTuple):
    """What the rows of one block see. Each range includes its start and not its stop."""

    starts: tl.tensor  # Of each row.
    stops: tl.tensor
    start: tl.tensor  # Of what any row sees, rounded down to the alignment.
    stop: tl.tensor
    shared_start: tl.tensor  # Of what every row sees.
    shared_stop: tl.tensor


@triton.jit
def filled(limits: Limits, sizes: Sizes, sample: tl.tensor) -> tl.tensor:
    """How many of a sample's keys are real."""
    end = sizes.keys
    if limits.key_lengths is not None:
        length = tl.load(limits.key_lengths + sample).to(tl.int64)
        end = tl.minimum(tl.maximum(length, 0), end).to(tl.int32)
    return end


@triton.jit
def of_queries(
    rows: tl.tuple, limits: Limits, sizes: Sizes, sample: tl.tensor, end: tl.tensor
) -> Sight:
    """The keys that some queries see. `rows` holds their indices, then the first and the last."""
    shift = end - sizes.queries
    positions = rows[0] + shift, rows[1] + shift, rows[2] + shift
    return _sight(positions, sizes.behind, sizes.ahead, 0, end, limits, sample, sizes.keys)


@triton.jit
def of_keys(
    rows: tl.tuple, limits: Limits, sizes: Sizes, sample: tl.tensor, end: tl.tensor
) -> Sight:
    """The queries that see some keys. What it says of keys from `end` on means nothing."""
    shift = end - sizes.queries
    return _sight(rows, sizes.ahead, sizes.behind, shift, end, limits, sample, sizes.keys)


@triton.jit
def block(start: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Consecutive rows, with the first and the last that is before `end`."""
    return start + tl.arange(0, ROWS), start, tl.minimum(start + ROWS, end) - 1


@triton.jit
def _sight(
    positions: tl.tuple,
    behind: tl.tensor,
    ahead: tl.tensor,
    origin: tl.tensor,
    end: tl.tensor,
    limits: Limits,
    sample: tl.tensor,
    keys: tl.tensor,
) -> Sight:
    """What `positions` see of those from `origin` to `end`, counted from `origin`."""
    at, first, last = positions
    starts, stops = tl.maximum(at - behind, origin), tl.minimum(at + ahead + 1, end)
    if limits.document_starts is None:  # Both bounds rise with the row.
        start, stop = tl.maximum(first - behind, origin), tl.minimum(last + ahead + 1, end)
        shared = tl.maximum(last - behind, origin), tl.minimum(first + ahead + 1, end)
        stop = tl.where(first <= last, stop, origin)
    else:
        index, real = sample.to(tl.int64) * keys + at, (at >= 0) & (at < end)
        starts = tl.maximum(starts, tl.load(limits.document_starts + index, mask=real, other=0))
        stops = tl.minimum(stops, tl.load(limits.document_ends + index, mask=real, other=0))
        start = tl.min(tl.where(starts < stops, starts, end))
        stop = tl.max(tl.where(starts < stops, stops, origin))
        shared = tl.max(starts), tl.min(stops)
    stop = tl.where(start < stop, stop - origin, 0)
    start = (start - origin) // ALIGNMENT * ALIGNMENT
    return Sight(
        starts - origin, stops - origin, start, stop, shared[0] - origin, shared[1] - origin
    )


@triton.jit
def hide(scores: tl.tensor, start: tl.tensor, sight: Sight) -> tl.tensor:
    """Put -inf where a row does not see a column. The columns are those from `start` on.

    Branches, rather than loops of their own for the edges, keep one pipeline of loads going.
    """
    # Of a product's columns, only bits 1 and 2 depend on the thread. The rest need no registers.
    columns = tl.arange(0, scores.shape[1])[None, :]
    constant, of_thread = columns - (columns & 6), (columns & 6) + start
    if start < sight.shared_start:
        scores = tl.where(constant >= sight.starts[:, None] - of_thread, scores, float("-inf"))
    if start + scores.shape[1] > sight.shared_stop:
        scores = tl.where(constant < sight.stops[:, None] - of_thread, scores, float("-inf"))
    return scores
