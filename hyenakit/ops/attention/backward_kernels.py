"""The backward kernels of `attention`. Each recomputes the weights p from the saved statistics:

    grad_scores = p * (grad_out @ v.T - delta)        delta = out . grad_out, for each query
    grad_q = scale * grad_scores @ k        grad_k = scale * grad_scores.T @ q
    grad_v = p.T @ grad_out                 grad_bias = grad_scores, summed where it broadcasts

Every sum is kept in one program's registers. There are no atomics, so the result is always
deterministic. `by_queries` holds ROWS queries and walks along the keys, STEP at a time.
`by_keys` does the reverse, and computes its scores as k @ q.T so that no tile needs transposing.
Together they take seven products, and tensor cores or the exponential bound them.

Memory bounds short sequences. Where one program holds all of a head's queries, `by_queries` gives
grad_k and grad_v too: five products, and one read of each input.
"""

import triton
import triton.language as tl

from hyenakit.ops.attention import softmax, tiles, visibility
from hyenakit.ops.attention.softmax import Scoring, Statistics
from hyenakit.ops.attention.tiles import Heads
from hyenakit.ops.attention.visibility import Limits, Sizes
from hyenakit.ops.device.arithmetic import rounded


@triton.jit
def _through_dropout(
    weights: tl.tensor, grad_survivors: tl.tensor, cells: tl.tuple, scoring: Scoring, sizes: Sizes
) -> tl.tuple:
    """The weights that survive, not yet boosted, and the gradient of those before dropout."""
    if scoring.seed is not None:
        kept = softmax.kept(cells, scoring, sizes)
        weights = tl.where(kept, weights, 0.0)
        grad_survivors = tl.where(kept, grad_survivors * softmax.boost(scoring), 0.0)
    return weights, grad_survivors


@triton.jit(do_not_specialize=Sizes._fields)
def by_queries(
    q: Heads,
    k: Heads,
    v: Heads,
    out: Heads,
    grad_out: Heads,
    grad_q: Heads,
    grad_k: Heads | None,
    grad_v: Heads | None,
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
    """Fill grad_q and the deltas; and grad_k and grad_v, if they are given."""
    dtype: tl.constexpr = q.data.dtype.element_ty
    sizes = Sizes(heads, queries, keys, behind, ahead)
    own = tiles.own_place(heads, queries, ROWS, LAST_FIRST=True)
    sample, head, own_start, _ = own
    end = visibility.filled(limits, sizes, sample)
    block = visibility.block(own_start, queries, ROWS)
    sight = visibility.of_queries(block, limits, sizes, sample, end)

    slots = softmax.slots(own, heads, ROWS)
    peak, log_sum = softmax.restore(statistics, slots)
    q_tile, grad_tile = tiles.load(q, own, ROWS, DIM), tiles.load(grad_out, own, ROWS, VALUE_DIM)
    delta = tiles.row_products(tiles.load(out, own, ROWS, VALUE_DIM), grad_tile)
    softmax.write(statistics.deltas, slots, delta)

    first, stop = sight.start, sight.stop
    if grad_k is not None:  # The keys that nothing sees need their zeros.
        first, stop = 0, keys
    q_sum = tiles.zeros(ROWS, DIM)
    for start in range(first, stop, STEP):
        place = sample, head // GROUP, start, end
        cells = sample, head, block[0][:, None], start + tl.arange(0, STEP)[None, :]
        k_tile = tiles.stream(k, k_descriptor, place, STEP, DIM)
        v_tile = tiles.stream(v, v_descriptor, place, STEP, VALUE_DIM)
        scores = softmax.scores(q_tile, k_tile, cells, start, sight, scoring, sizes)
        grad_weights = tiles.pair_products(grad_tile, v_tile)
        weights = softmax.weights(scores, peak[:, None], log_sum[:, None])
        survivors, grad_weights = _through_dropout(weights, grad_weights, cells, scoring, sizes)
        grad_scores = (weights * (grad_weights - delta[:, None])).to(dtype)
        q_sum = tiles.add_weighted(q_sum, grad_scores, k_tile)
        if grad_k is not None:
            place = sample, head, start, keys
            survivors = survivors.to(dtype).T
            v_sum = tiles.add_weighted(tiles.zeros(STEP, VALUE_DIM), survivors, grad_tile)
            tiles.store(grad_v, place, tiles.scaled(v_sum, softmax.boost(scoring)), VALUE_DIM)
            k_sum = tiles.add_weighted(tiles.zeros(STEP, DIM), grad_scores.T, q_tile)
            tiles.store(grad_k, place, tiles.scaled(k_sum, scoring.scale), DIM)
    tiles.store(grad_q, own, tiles.scaled(q_sum, scoring.scale), DIM)


@triton.jit(do_not_specialize=Sizes._fields)
def by_keys(
    q: Heads,
    k: Heads,
    v: Heads,
    grad_out: Heads,
    grad_k: Heads,
    grad_v: Heads,
    q_descriptor: tl.tensor_descriptor,
    grad_out_descriptor: tl.tensor_descriptor,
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
    """Fill grad_k and grad_v."""
    dtype: tl.constexpr = q.data.dtype.element_ty
    sizes = Sizes(heads, queries, keys, behind, ahead)
    own = tiles.own_place(heads // GROUP, keys, ROWS)
    sample, kv_head, own_start, _ = own
    end = visibility.filled(limits, sizes, sample)
    block, real = visibility.block(own_start, end, ROWS), (sample, kv_head, own_start, end)
    k_tile, v_tile = tiles.load(k, real, ROWS, DIM), tiles.load(v, real, ROWS, VALUE_DIM)
    sight = visibility.of_keys(block, limits, sizes, sample, end)

    k_sum, v_sum = tiles.zeros(ROWS, DIM), tiles.zeros(ROWS, VALUE_DIM)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        for start in range(sight.start, sight.stop, STEP):
            place, query = (sample, head, start, queries), start + tl.arange(0, STEP)
            cells = sample, head, query[None, :], block[0][:, None]
            q_tile = tiles.stream(q, q_descriptor, place, STEP, DIM)
            grad_tile = tiles.stream(grad_out, grad_out_descriptor, place, STEP, VALUE_DIM)
            scores = softmax.scores(k_tile, q_tile, cells, start, sight, scoring, sizes)
            # Here a thread needs the statistics of many queries, so each is read as late as can be.
            slots = softmax.slots(place, heads, STEP)
            peak, log_sum = softmax.restore(statistics, slots)
            grad_weights = tiles.pair_products(v_tile, grad_tile)
            weights = softmax.weights(scores, peak[None, :], log_sum[None, :])
            survivors, grad_weights = _through_dropout(weights, grad_weights, cells, scoring, sizes)
            v_sum = tiles.add_weighted(v_sum, survivors.to(dtype), grad_tile)
            grad_scores = weights * (grad_weights - softmax.read(statistics.deltas, slots)[None, :])
            k_sum = tiles.add_weighted(k_sum, grad_scores.to(dtype), q_tile)

    if limits.key_lengths is not None:
        filled = block[0][:, None] < end
        k_sum, v_sum = tiles.masked(k_sum, filled), tiles.masked(v_sum, filled)
    tiles.store(grad_k, own, tiles.scaled(k_sum, scoring.scale), DIM)
    tiles.store(grad_v, own, tiles.scaled(v_sum, softmax.boost(scoring)), VALUE_DIM)


@triton.jit(
    do_not_specialize=[  # All but `keys`: where that is a multiple of 16, the stores are wide.
        *("heads", "queries", "behind", "ahead"),
        *("batch", "bias_batch", "bias_heads", "bias_rows", "shares"),
    ]
)
def by_bias(
    q: Heads,
    k: Heads,
    v: Heads,
    grad_out: Heads,
    grad_bias: tl.tensor,
    statistics: Statistics,
    scoring: Scoring,
    limits: Limits,
    heads: int,
    queries: int,
    keys: int,
    behind: int,
    ahead: int,
    batch: int,
    bias_batch: int,
    bias_heads: int,
    bias_rows: int,
    shares: int,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Fill grad_bias, which is (shares, bias_batch, bias_heads, bias_rows, keys).

    A program owns one (ROWS, STEP) tile of it, and sums its share of the tiles of scores that this
    one was broadcast to: along each axis either all of them or its own.
    """
    sizes = Sizes(heads, queries, keys, behind, ahead)
    row_blocks = tl.cdiv(bias_rows, ROWS)
    plane, own_block, start, _ = tiles.own_place(row_blocks, keys, STEP)
    own_head, own_sample = plane % bias_heads, plane // bias_heads % bias_batch
    key = start + tl.arange(0, STEP)[None, :]
    each_head, each_block = heads // bias_heads, tl.cdiv(queries, ROWS) // row_blocks
    terms = batch // bias_batch * each_head * each_block

    total = tl.zeros((ROWS, STEP), tl.float32)
    for term in range(plane // (bias_heads * bias_batch), terms, shares):
        first = (own_block + term % each_block) * ROWS
        head = own_head + term // each_block % each_head
        sample = own_sample + term // (each_block * each_head)
        end = visibility.filled(limits, sizes, sample)
        block = visibility.block(first, queries, ROWS)
        sight = visibility.of_queries(block, limits, sizes, sample, end)
        if (start < sight.stop) & (start + STEP > sight.start):
            rows, columns = (sample, head, first, queries), (sample, head // GROUP, start, end)
            q_tile, k_tile = tiles.load(q, rows, ROWS, DIM), tiles.load(k, columns, STEP, DIM)
            cells, slots = (sample, head, block[0][:, None], key), softmax.slots(rows, heads, ROWS)
            scores = softmax.scores(q_tile, k_tile, cells, start, sight, scoring, sizes)
            grad_tile = tiles.load(grad_out, rows, ROWS, VALUE_DIM)
            grad_weights = tiles.pair_products(grad_tile, tiles.load(v, columns, STEP, VALUE_DIM))
            peak, log_sum = softmax.restore(statistics, slots)
            weights = softmax.weights(scores, peak[:, None], log_sum[:, None])
            grad_weights = _through_dropout(weights, grad_weights, cells, scoring, sizes)[1]
            total += weights * (grad_weights - softmax.read(statistics.deltas, slots)[:, None])

    grad_bias += plane.to(tl.int64) * bias_rows * keys + key
    if bias_rows == 1:
        tl.store(grad_bias, tl.sum(total, 0)[None, :], mask=key < keys)
    else:
        row = own_block * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < bias_rows) & (key < keys)
        values = rounded(total, grad_bias.dtype.element_ty)
        tl.store(grad_bias + row.to(tl.int64) * keys, values, mask=inside)
