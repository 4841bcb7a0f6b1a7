"""What the sdpa backend hands to PyTorch."""

import pytest
import torch
from torch.nn import functional as F

from hyenakit import ops
from hyenakit.ops.attention.blocks import BLOCK
from tests.ops.attention.cases import SDPA, randn


@pytest.fixture
def sdpa_calls(monkeypatch):
    calls, sdpa = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        calls.append((args, kwargs))
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_plain_calls_reach_sdpa_with_no_mask_and_no_copy(sdpa_calls, causal, kv_heads):
    packed = randn(2, SDPA.long, 4 + 2 * kv_heads, 8, dtype=torch.float16)
    inputs = packed.split([4, kv_heads, kv_heads], dim=2)
    ops.attention(*inputs, causal=causal, backend="sdpa")
    [(args, kwargs)] = sdpa_calls
    assert [x.data_ptr() for x in args] == [x.data_ptr() for x in inputs]
    assert kwargs["attn_mask"] is None
    assert kwargs["is_causal"] == causal


def test_keys_outside_the_window_are_skipped(sdpa_calls):
    SDPA.run(*SDPA.make(3 * BLOCK, heads=1), causal=True, window=10)
    assert [k.shape[2] for (_, k, _), _ in sdpa_calls] == [BLOCK, BLOCK + 16, BLOCK + 16]


def test_only_the_last_block_can_have_a_ragged_mask(sdpa_calls):
    """On CUDA, SDPA makes a padded copy of such a mask."""
    SDPA.run(*SDPA.make(3 * BLOCK - 1, 3 * BLOCK + 2, heads=1), causal=True)
    assert [kwargs["attn_mask"].stride(2) % 16 for _, kwargs in sdpa_calls] == [0, 0, 2]


def test_auto_takes_sdpa_for_float32():
    assert ops.explain("attention", *SDPA.make(9)).chosen == "sdpa"
