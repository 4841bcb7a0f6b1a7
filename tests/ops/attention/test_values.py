"""Every backend of attention against float64 maths, outputs and gradients."""

import math
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from hyenakit.ops.attention.blocks import BLOCK
from tests.ops.attention.cases import GPU, assert_matches, cases, documents, integers, randn
from tests.ops.attention.oracle import exact, mix, weights
from tests.support import DEVICE

CAUSAL, WINDOW = {"causal": True}, {"causal": True, "window": 30}


@cases(
    "length options",
    product([1, 2, 197, BLOCK, BLOCK + 1, 2 * BLOCK + 1], [{}, CAUSAL, WINDOW]),
    triton=[
        (1, {}),
        (2, CAUSAL),
        (128, {}),
        (129, CAUSAL),
        (197, {}),
        (256 if GPU else 64, CAUSAL),
        (257, WINDOW),
    ],
)
def test_lengths(backend, length, options):
    batch = (
        (256 if GPU else 8) if length == 2 else 1
    )  # One query's gradient over two keys may nearly cancel.
    backend.check(*backend.make(length, batch=batch, heads=1), **options)


@cases(
    "lengths causal window",
    product([(1, 40), (40, 1), (5, 300), (300, 7), (300, 400)], [False, True], [None, 1, 39, 400]),
    triton=[
        ((1, 40), True, 39),
        ((40, 1), False, None),
        ((20, 300), False, 1),
        ((300, 7), True, None),
        ((300, 7), False, 100),
    ],
)
def test_the_last_query_aligns_with_the_last_key(backend, lengths, causal, window):
    backend.check(*backend.make(*lengths, batch=1, heads=1), causal=causal, window=window)


@cases(
    "shape",
    [{"dim": 3}, {"dim": 111}, {"kv_heads": 1}, {"kv_heads": 2}, {"value_dim": 24}],
    triton=[{"kv_heads": 2, "value_dim": 24}],
    dtypes=True,
)
def test_head_shapes(backend, shape, dtype):
    backend.check(*backend.make(43, heads=4, **shape, dtype=dtype), causal=True, scale=0.1)


@cases(
    "long axes boolean",
    product([False, True], ["bhqk", "1hqk", "b11k", "b1q1", "qk", "k"], [False, True]),
    triton=[
        (False, "bhqk", False),
        (False, "b1q1", False),
        (False, "b1qk", True),
        (False, "1hqk", False),
        (True, "b11k", False),
    ],
)
def test_bias_broadcasts(backend, long, axes, boolean):
    length = backend.long if long else 43
    bias = randn(*({"b": 2, "h": 2, "1": 1}.get(axis, length) for axis in axes))
    backend.check(*backend.make(length), bias=bias > -1 if boolean else bias, causal=True)


@cases(
    "length causal",
    product([1, 43, 300], [False, True]),
    triton=[(1, True), (43, True), (260 if GPU else 140, False)],
)
def test_segments(backend, length, causal):
    segments = documents(length)
    out = backend.check(*backend.make(length, heads=1), segments=segments, causal=causal)
    assert not out[segments == -1].any()


@cases(
    "queries keys options",
    product([1, 9, 300], [350], [{}, CAUSAL, {"causal": True, "window": 5}]),
    triton=[(1, 260, CAUSAL), (9, 70, {}), (30, 260, {"causal": True, "window": 5})],
)
def test_key_lengths_hide_whatever_the_cache_holds(backend, queries, keys, options):
    q, k, v = backend.make(queries, keys, batch=3, heads=1)
    options = options | {"key_lengths": integers([keys, 17, 0])}
    unfilled = torch.arange(keys, device=DEVICE) >= options["key_lengths"][:, None]
    dirty = [x.masked_fill(unfilled[..., None, None], math.nan) for x in (k, v)]
    assert_matches(backend.run(q, *dirty, **options), exact(q, k, v, **options), [q, k, v])


@cases("bias_dtype", [None, torch.float32], triton=[None], dtypes=True)
def test_every_option_at_once(backend, bias_dtype, dtype):
    queries, keys = backend.long, backend.long + 20
    backend.check(
        *backend.make(queries, keys, kv_heads=1, value_dim=24, dtype=dtype),
        causal=True,
        window=25,
        bias=randn(2, queries, keys, dtype=bias_dtype or dtype),
        segments=documents(keys),
        key_lengths=integers([queries - 10, keys]),
    )


@cases("finite", [False, True], dtypes=True)
def test_masked_rows_give_zero(backend, finite, dtype):
    """And the other rows start with a block of keys that is all hidden."""
    length = backend.long
    bias = torch.randn(length, length, device=DEVICE, dtype=dtype)
    bias[[3, -1]] = bias[:, : length // 64 * 64] = torch.finfo(dtype).min if finite else -math.inf
    inputs = backend.make(length, batch=1, heads=1, dtype=dtype)
    assert not backend.check(*inputs, bias=bias.requires_grad_())[:, [3, -1]].any()


@cases("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_inputs(backend, sizes):
    batch, queries, keys = sizes
    inputs, bias = backend.make(queries, keys, batch=batch), randn(keys)
    for trained, options in [(inputs, {}), ([*inputs, bias], {"bias": bias})]:
        out = backend.run(*inputs, causal=True, **options)
        assert torch.equal(out, torch.zeros_like(inputs[0]))
        assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), trained))


@cases("length", [100, 300], triton=[100])
def test_dropout_gradients_use_the_mask_of_the_forward_pass(backend, length):
    (q, k, v), bias = backend.make(length, batch=1), randn(length)
    # Identity values make the output show the weights themselves.
    eye = torch.eye(length).to(v)[None, :, None].expand(1, -1, 2, -1)
    values = F.pad(torch.cat((eye, v), dim=-1), (0, -length % 8))
    out = backend.run(q, k, values, causal=True, bias=bias, dropout=0.25)
    kept, p = out[..., :length].transpose(1, 2) != 0, weights(q, k, causal=True, bias=bias)
    assert kept[p > 0].double().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_matches(out, mix(p * kept / 0.75, values), [q, k, v, bias])


@cases()
def test_nan_stays_in_its_sample(backend):
    inputs = backend.make(43, heads=1)
    dirty = [torch.cat([x, torch.full_like(x[:1], math.nan)]) for x in inputs]
    assert_matches(backend.run(*dirty, window=9)[:2], exact(*inputs, window=9), inputs)


@cases("masked", [False, True], triton=None if GPU else [])
def test_more_heads_than_a_cuda_grid_holds(backend, masked):
    q, k, v = backend.make(2, batch=65_537, heads=1, dim=16 if GPU else 2)
    bias = randn(65_537, 1, 2, 2) if masked else None
    scores = q.double()[:, :, 0] @ k.double()[:, :, 0].mT / math.sqrt(q.shape[3])
    want = mix(torch.softmax(scores[:, None] + (bias if masked else 0), dim=-1), v)
    assert_matches(backend.run(q, k, v, bias=bias), want, [q, k, v, bias])


@cases("length window", [(14_113, 100), *[(33_728, None)] * GPU], triton=None if GPU else [])
def test_long_sequences(backend, length, window):
    q, k, v = backend.make(length, batch=1, heads=1)
    got = backend.run(q, k, v, causal=True, window=window)[:, -50:]
    assert_matches(got, exact(q[:, -50:], k, v, causal=True, window=window), [q, k, v])
