"""The kernels of `attention_step`, which launches and memory bound.

`attend` gives each head several programs, which take turns along the cache in tiles of
(BLOCK, SPAN), with HEAD padded to SPAN. Each rotates the query and the new key for itself. It
leaves its largest score, the sum of their exponentials, and the values' sum under those weights.
`merge` joins these. One query is too few for a tensor core, so the products are plain sums.
"""

import triton
import triton.language as tl

from hyenakit.ops.device.arithmetic import TURN, cos_sin
from hyenakit.ops.device.overlap import prefetch, wait_for_input
from hyenakit.ops.steps.operands import Cache

_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that the difference of two is.


@triton.jit
def _turns(
    frequencies: tl.tensor | None, pairs: tl.tensor, LOG_RATIO: tl.constexpr, SCALE: tl.constexpr
) -> tl.tensor:
    """For each position, in float64. LOG_RATIO is that of one frequency to the one before."""
    if frequencies is None:
        radians = tl.exp(pairs.to(tl.float64) * tl.full((), LOG_RATIO, tl.float64))
    else:
        radians = tl.load(frequencies + pairs).to(tl.float64)
    return radians / tl.full((), SCALE * TURN, tl.float64)


@triton.jit
def _head(start: tl.tensor, channels: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    return tl.load(start + channels, tl.arange(0, channels.shape[1])[None, :] < HEAD, 0.0).to(
        tl.float32
    )


@triton.jit
def _tile(
    cache: Cache, rows: tl.tensor, inside: tl.tensor, HEAD: tl.constexpr, SPAN: tl.constexpr
) -> tl.tuple:
    """Like the weights, it is not read again in this step, so it should be the first out of L2."""
    channels = tl.arange(0, SPAN)[None, :]
    at, inside = rows + channels, inside & (channels < HEAD)
    keys = tl.load(cache[0] + at, inside, 0.0, eviction_policy="evict_first")
    return keys, tl.load(cache[1] + at, inside, 0.0, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["size", "splits"])
def attend(
    qkv: tl.tensor,
    cache: Cache,
    frequencies: tl.tensor | None,
    parts: tl.tensor,
    size: int,
    splits: int,
    LOG_RATIO: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`parts` is (batch, splits, HEADS, 2 * SPAN). With no SCALE, nothing is rotated."""
    head, split = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % splits
    sample = (tl.program_id(0) // HEADS // splits).to(tl.int64)
    kv_head, channels = head // (HEADS // KV_HEADS), tl.arange(0, SPAN)[None, :]
    if SCALE is not None:
        turns = _turns(frequencies, channels % (HEAD // 2), LOG_RATIO, SCALE)
    keys, values, counts = cache
    lanes, stride = tl.arange(0, BLOCK)[:, None], KV_HEADS * HEAD
    start, slots = (sample * size * KV_HEADS + kv_head) * HEAD, split * BLOCK + lanes
    if OVERLAP:
        lines = start + tl.minimum(slots, size - 1).to(tl.int64) * stride
        lines += tl.minimum(64 * tl.arange(0, (SPAN + 63) // 64)[None, :], HEAD - 1)
        prefetch(keys + lines)
        prefetch(values + lines)
    wait_for_input(OVERLAP)

    # The first tile does not wait to learn how many slots are filled.
    old_k, old_v = _tile(cache, start + slots.to(tl.int64) * stride, slots < size, HEAD, SPAN)
    seen, row = tl.load(counts + sample), qkv + sample * (HEADS + 2 * KV_HEADS) * HEAD
    query, key = row + head * HEAD, row + (HEADS + kv_head) * HEAD
    q, k = _head(query, channels, HEAD), _head(key, channels, HEAD)
    v = _head(key + KV_HEADS * HEAD, channels, HEAD)
    if SCALE is not None:
        partners, turns = (channels + HEAD // 2) % HEAD, turns * seen.to(tl.float64)
        cos, sin = cos_sin(turns - tl.floor(turns))
        sin = tl.where(channels < HEAD // 2, -sin, sin)
        q = q * cos + _head(query, partners, HEAD) * sin
        k = k * cos + _head(key, partners, HEAD) * sin
    q *= HEAD**-0.5

    # The first program takes the new position from its registers, and all leave its slot out.
    slot, filled = (seen % size).to(tl.int32), tl.minimum(seen, size).to(tl.int32)
    peak = tl.where(split == 0, tl.sum(q * k), _NO_SCORE)
    mass = ((split == 0) & (lanes == 0)).to(tl.float32)
    total = mass * v
    for _ in range(split * BLOCK, filled, splits * BLOCK):
        visible = (slots < filled) & (slots != slot)
        scores = tl.where(visible, tl.sum(old_k * q, 1, keep_dims=True), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        fade, shares = tl.exp(peak - new_peak), tl.exp(scores - new_peak)
        total = fade * total + tl.where(visible, shares * old_v, 0.0)
        peak, mass, slots = new_peak, fade * mass + shares, slots + splits * BLOCK
        old_k, old_v = _tile(cache, start + slots.to(tl.int64) * stride, slots < filled, HEAD, SPAN)

    part = parts + tl.program_id(0).to(tl.int64) * (2 * SPAN)
    tl.store(part + channels, tl.sum(total, 0, keep_dims=True))
    tl.store(part + SPAN, peak)
    tl.store(part + SPAN + 1, tl.sum(mass))
    if (split == 0) & (head % (HEADS // KV_HEADS) == 0):
        new = start + slot.to(tl.int64) * stride + channels
        tl.store(keys + new, k, channels < HEAD)
        tl.store(values + new, v, channels < HEAD)


@triton.jit(do_not_specialize=["room", "splits"], debug=True)  # Or it asserts nothing.
def merge(
    parts: tl.tensor,
    seen: tl.tensor,
    y: tl.tensor,
    new_seen: tl.tensor,
    room: int | None,
    splits: int,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes COLUMNS channels of one head: so few that one warp holds them."""
    row, piece = tl.program_id(0) // (SPAN // COLUMNS), tl.program_id(0) % (SPAN // COLUMNS)
    sample, head = (row // HEADS).to(tl.int64), row % HEADS
    split = tl.arange(0, MOST_SPLITS)[:, None]
    channels = piece * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part, used = parts + ((sample * splits + split) * HEADS + head) * (2 * SPAN), split < splits
    wait_for_input(OVERLAP)

    before, totals = tl.load(seen + sample), tl.load(part + channels, used, 0.0)
    peaks, masses = tl.load(part + SPAN, used, _NO_SCORE), tl.load(part + SPAN + 1, used, 0.0)
    shares = tl.exp(peaks - tl.max(peaks, 0, keep_dims=True))
    mean = tl.sum(shares * totals, 0, keep_dims=True) / tl.sum(shares * masses, 0, keep_dims=True)
    tl.store(y + (sample * HEADS + head) * HEAD + channels, mean, channels < HEAD)
    tl.store(new_seen + sample, before + 1, tl.program_id(0) % (HEADS * SPAN // COLUMNS) == 0)
    if room is not None:
        tl.device_assert(before < room, "the sequence has outgrown the max_length of its state")
