"""The tiles of the kernels of one position."""

from typing import Any

import torch

from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card, ceil_div

MOST_FEATURES, WIDEST_HEAD = 32768, 256
EPOCH_TILE = 512  # The lags that a program sums at once.
_STATE_TILE, _MOST_SAMPLES = 1024, 32  # For one warp of `filter_step`.
_MOST_KEY_READS = 2**26  # In numbers.
_KEY_TILE, _MERGED_TILE = 2048, 256
_ATTENDING_PER_PROCESSOR, _MOST_SPLITS = 16, 64
ATTENTION_WARPS = 2


def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 2)


def is_small(batch: int, width: int) -> bool:
    """Whether a block is quicker on these kernels, in which each sample reads the weights anew."""
    return batch <= (8 if width <= 768 else 4 if width <= 1280 else 2)


def is_short(keys: torch.Tensor, heads: int) -> bool:
    """Whether launches cost attention more than it loses by reading the keys for each head."""
    return keys.numel() // keys.shape[-2] * heads <= _MOST_KEY_READS


def overlap(device: torch.device) -> dict[str, bool]:
    able = card(device).capability >= 90 and not triton_support.INTERPRETING
    return {"OVERLAP": able, "launch_pdl": able}


def samples(width: int) -> int:
    return min(ceil_div(_STATE_TILE, width), _MOST_SAMPLES)


def product(features: int, streams: int) -> dict[str, Any]:
    """For outputs that each take `streams` rows of weights."""
    span = padded(features)
    rows = max(2, 2048 // span) if span <= 8192 else 1
    return {
        "FEATURES": features,
        "SPAN": span,
        "ROWS": rows,
        "num_warps": 2 if span <= 2048 else min(span * rows * streams // 2048, 16),
    }


def mixer(features: int) -> dict[str, Any]:
    span = padded(features)
    return {"FEATURES": features, "SPAN": span, "num_warps": 1 if span <= 2048 else span // 1024}


def attention(rows: int, size: int, head_dim: int, device: torch.device) -> tuple[int, int]:
    """The keys in a tile, and the programs for each of the `rows` heads in a batch."""
    block = min(_KEY_TILE // padded(head_dim), 128)
    return block, min(ceil_div(size, block), _most_splits(rows, device))


def merging(rows: int, head_dim: int, device: torch.device) -> dict[str, int]:
    """For a cache of any size, so that a longer one compiles nothing."""
    splits = padded(_most_splits(rows, device))
    columns = min(_MERGED_TILE // splits, padded(head_dim))
    return {"MOST_SPLITS": splits, "COLUMNS": columns, "num_warps": 1}


def _most_splits(rows: int, device: torch.device) -> int:
    return min(ceil_div(card(device).processors * _ATTENDING_PER_PROCESSOR, rows), _MOST_SPLITS)
