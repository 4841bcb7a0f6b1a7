import itertools
import math
import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from hyenakit import ops
from hyenakit.ops.attention.blocks import BLOCK
from hyenakit.ops.dispatch import record_backends
from tests.support import DEVICE, TOLERANCE, relative_error

LONG = BLOCK + 44


@pytest.fixture(params=["sdpa", "reference"])
def backend(request):
    return request.param


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def make(queries, keys=None, *, batch=2, heads=4, kv_heads=None, dim=8, value_dim=None, **dtype):
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    return (
        randn(batch, queries, heads, dim, **dtype),
        randn(batch, keys, kv_heads, dim, **dtype),
        randn(batch, keys, kv_heads, value_dim or dim, **dtype),
    )


def integers(values):
    return torch.tensor(values, device=DEVICE)


def documents(length):
    """Two rows with padding at either end, and a value that comes back as a new document."""
    rows = integers([[-1, 0, 0, 1, 0, 0], [7, 7, 7, 3, -1, -1]])
    return rows[:, torch.arange(length) * 6 // length]


def visibility(queries, keys, causal, window, segments, end):
    """Which keys each query of one sample sees."""
    if segments is not None:
        runs = enumerate(itertools.groupby(segments.tolist()))
        spans = [(n, value) for n, (value, run) in runs for _ in run]
        run_of = torch.tensor([n for n, _ in spans])
    seen = torch.zeros(queries, keys, dtype=torch.bool)
    for row, at in zip(seen, range(end - queries, end), strict=True):
        row[:end] = True
        if causal:
            row[max(at + 1, 0) :] = False
        if window is not None:
            row &= (torch.arange(keys) - at).abs() < window
        if segments is not None:
            row &= run_of == spans[at][0] if at >= 0 and spans[at][1] != -1 else False
    return seen.to(DEVICE)


def weights(
    q, k, *, causal=False, window=None, bias=None, segments=None, key_lengths=None, scale=None
):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k = k.double().repeat_interleave(heads // k.shape[2], dim=2)
    scores = q.double().transpose(1, 2) @ k.permute(0, 2, 3, 1) * (scale or 1 / math.sqrt(dim))
    ends = [keys] * batch if key_lengths is None else key_lengths.tolist()
    rows = [None] * batch if segments is None else segments
    samples = zip(rows, ends, strict=True)
    seen = torch.stack([visibility(queries, keys, causal, window, *s) for s in samples])[:, None]
    if bias is not None and bias.dtype == torch.bool:
        seen = seen & bias
    elif bias is not None:
        seen = seen & (bias > torch.finfo(bias.dtype).min)
        scores = scores + bias.double()
    numerators = torch.where(seen, scores, 0).exp() * seen
    return numerators / numerators.sum(-1, keepdim=True).clamp(min=1e-100)


def mix(p, v):
    v = v.double().repeat_interleave(p.shape[1] // v.shape[2], dim=2)
    return (p @ v.transpose(1, 2)).transpose(1, 2)


def exact(q, k, v, **options):
    return mix(weights(q, k, **options), v)


def run(backend, *args, **options):
    with record_backends() as used:
        out = ops.attention(*args, **options, backend=backend)
    assert used == {"attention": {backend}}
    return out


def assert_matches(got, want, inputs, grad=None):
    """Compare the outputs, then the gradients of those inputs that need one."""
    tolerance = TOLERANCE[got.dtype]
    assert relative_error(got, want) <= tolerance
    inputs = [x for x in inputs if x is not None and x.requires_grad]
    grad = torch.randn_like(got) if grad is None else grad
    got_grads = torch.autograd.grad(got, inputs, grad)
    want_grads = torch.autograd.grad(want, inputs, grad.double())
    for got_grad, want_grad in zip(got_grads, want_grads, strict=True):
        if want_grad.norm() < 1e-9:  # A softmax over one key is constant.
            assert got_grad.norm() <= tolerance * grad.norm()
        else:
            assert relative_error(got_grad, want_grad) <= 2 * tolerance


def check(backend, q, k, v, grad=None, **options):
    got = run(backend, q, k, v, **options)
    assert got.dtype == q.dtype
    assert_matches(got, exact(q, k, v, **options), [q, k, v, options.get("bias")], grad)
    return got


@pytest.mark.parametrize("length", [1, 2, 197, BLOCK, BLOCK + 1, 2 * BLOCK + 1])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 30}], ids=str)
def test_lengths(backend, length, options):
    check(backend, *make(length, batch=1, heads=3), **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (40, 1), (5, LONG), (LONG, 7), (LONG, 400)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 39, 400])
def test_the_last_query_aligns_with_the_last_key(backend, queries, keys, causal, window):
    check(backend, *make(queries, keys, heads=1), causal=causal, window=window)


@pytest.mark.parametrize(
    "shape",
    [{"dim": 3}, {"dim": 111}, {"kv_heads": 1}, {"kv_heads": 2}, {"value_dim": 16}],
    ids=str,
)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_head_shapes(backend, shape, dtype):
    check(backend, *make(43, **shape, dtype=dtype), causal=True, scale=0.1)


@pytest.mark.parametrize("length", [43, LONG])
@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "b11k", "b1q1", "qk", "k"])
@pytest.mark.parametrize("boolean", [False, True])
def test_bias_broadcasts(backend, length, axes, boolean):
    bias = randn(*({"b": 2, "h": 2, "1": 1}.get(axis, length) for axis in axes))
    if boolean or axes.endswith("1"):  # A bias that is constant along the keys has no gradient.
        bias = bias > -1 if boolean else bias.detach()
    check(backend, *make(length, heads=2), bias=bias, causal=True)


@pytest.mark.parametrize("length", [1, 43, LONG])
@pytest.mark.parametrize("causal", [False, True])
def test_segments(backend, length, causal):
    segments = documents(length)
    out = check(backend, *make(length), segments=segments, causal=causal)
    assert not out[segments == -1].any()


@pytest.mark.parametrize("queries", [1, 9, LONG])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 5}], ids=str)
def test_key_lengths_hide_whatever_the_cache_holds(backend, queries, options):
    q, k, v = make(queries, 350, batch=3, heads=1)
    options = options | {"key_lengths": integers([350, 17, 0])}
    unfilled = torch.arange(350, device=DEVICE) >= options["key_lengths"][:, None]
    dirty = [x.masked_fill(unfilled[..., None, None], math.nan) for x in (k, v)]
    assert_matches(run(backend, q, *dirty, **options), exact(q, k, v, **options), [q, k, v])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("bias_dtype", [None, torch.float32], ids=str)
def test_every_option_at_once(backend, dtype, bias_dtype):
    check(
        backend,
        *make(LONG, 320, kv_heads=2, value_dim=16, dtype=dtype),
        causal=True,
        window=50,
        bias=randn(4, LONG, 320, dtype=bias_dtype or dtype),
        segments=documents(320),
        key_lengths=integers([290, 320]),
    )


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("finite", [False, True])
def test_masked_rows_give_zero(backend, dtype, finite):
    bias = torch.randn(LONG, LONG, device=DEVICE, dtype=dtype)
    lowest = torch.finfo(dtype).min if finite else -math.inf
    bias[[3, -1]] = bias[:, :BLOCK] = lowest
    out = check(backend, *make(LONG, heads=1, dtype=dtype), bias=bias.requires_grad_())
    assert not out[:, [3, -1]].any()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_inputs(backend, batch, queries, keys):
    inputs = make(queries, keys, batch=batch)
    out = run(backend, *inputs, causal=True)
    assert torch.equal(out, torch.zeros_like(inputs[0]))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


@pytest.mark.parametrize("length", [100, LONG])
def test_dropout_gradients_use_the_mask_of_the_forward_pass(backend, length):
    q, k, v = make(length, heads=2, batch=1)
    # Identity values make the output show the weights themselves.
    eye = torch.eye(length, device=DEVICE)[None, :, None].expand(1, -1, 2, -1)
    values = F.pad(torch.cat((eye, v), dim=-1), (0, -length % 8))
    out = run(backend, q, k, values, causal=True, dropout=0.25)
    kept, p = out[..., :length].transpose(1, 2) != 0, weights(q, k, causal=True)
    assert kept[p > 0].double().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_matches(out, mix(p * kept / 0.75, values), [q, k, v])


LAYOUTS = {
    "packed": lambda: randn(2, 43, 3, 4, 8)[:, :, 1],
    "sliced": lambda: randn(2, 86, 4, 16)[:, ::2, :, ::2],
    "transposed": lambda: randn(8, 4, 43, 2).permute(3, 2, 1, 0),
    "expanded": lambda: randn(1, 43, 1, 8).expand(2, -1, 4, -1),
    "odd offset": lambda: randn(2 * 43 * 4 * 8 + 1)[1:].view(2, 43, 4, 8),
    "constant": lambda: randn(1).expand(2, 43, 4, 8),
}


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "constant"])
@pytest.mark.parametrize("window", [None, 9])
def test_input_layouts(backend, layout, window):
    check(backend, *(LAYOUTS[layout]() for _ in range(3)), causal=True, window=window)


@pytest.mark.parametrize("layout", ["transposed", "constant"])
def test_output_gradient_layouts(backend, layout):
    check(backend, *make(43), grad=LAYOUTS[layout]().detach(), causal=True)


@pytest.mark.parametrize("trained", range(4), ids=["q", "k", "v", "bias"])
def test_one_input_needs_a_gradient(backend, trained):
    inputs = [*make(LONG, heads=1), randn(LONG, LONG)]
    *qkv, bias = (x if n == trained else x.detach() for n, x in enumerate(inputs))
    check(backend, *qkv, bias=bias)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_backward_twice(backend, dropout):
    inputs = make(LONG, heads=1)
    before = [x.clone() for x in inputs]
    loss = run(backend, *inputs, causal=True, dropout=dropout).square().sum()
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert all(map(torch.equal, inputs, before))


def test_nan_stays_in_its_sample(backend):
    q, k, v = make(43)
    dirty = [x.index_fill(0, integers([0]), math.nan) for x in (q, k, v)]
    assert relative_error(run(backend, *dirty, window=9)[1], exact(q, k, v, window=9)[1]) < 1e-5


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_with_mixed_dtypes(backend, window, recompute):
    q, k, v = make(LONG, heads=1, dtype=torch.bfloat16)

    def attend(q, k, v):
        return run(backend, q.float(), k, v.float(), causal=True, window=window)

    with torch.autocast(DEVICE, torch.bfloat16):
        got = checkpoint(attend, q, k, v, use_reentrant=False) if recompute else attend(q, k, v)
    assert got.dtype == torch.bfloat16
    assert_matches(got, exact(q, k, v, causal=True, window=window), [q, k, v])


def test_inference_mode_then_training(backend):
    inputs = make(LONG, heads=1)
    with torch.inference_mode():
        inferred = run(backend, *inputs, window=30)
    torch.testing.assert_close(inferred, check(backend, *inputs, window=30))


@pytest.mark.parametrize("masked", [False, True])
def test_compiles_without_a_graph_break(backend, masked):
    torch.compiler.reset()
    inputs, options = make(LONG, kv_heads=2), {"causal": True}
    if masked:
        options |= {"window": 30, "bias": randn(LONG, LONG), "segments": documents(LONG)}
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    got = compiled(*inputs, **options, backend=backend)
    assert_matches(got, exact(*inputs, **options), [*inputs, options.get("bias")])


@pytest.mark.parametrize("masked", [False, True])
def test_more_heads_than_a_cuda_grid_holds(backend, masked):
    q, k, v = make(2, batch=65_537, heads=1)
    bias = randn(65_537, 1, 2, 2) if masked else None
    scores = q.double()[:, :, 0] @ k.double()[:, :, 0].mT / math.sqrt(8)
    want = mix(torch.softmax(scores[:, None] + (bias if masked else 0), dim=-1), v)
    assert_matches(run(backend, q, k, v, bias=bias), want, [q, k, v, bias])


@pytest.mark.parametrize(
    ("length", "window"), [(14_113, 100), pytest.param(33_728, None, marks=pytest.mark.gpu)]
)
def test_long_sequences(backend, length, window):
    q, k, v = make(length, batch=1, heads=1)
    got = run(backend, q, k, v, causal=True, window=window)[:, -50:]
    assert_matches(got, exact(q[:, -50:], k, v, causal=True, window=window), [q, k, v])


@pytest.mark.gpu
def test_cuda_graph_capture_on_a_side_stream(backend):
    q, k, v = (x.detach() for x in make(LONG))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    options = {"causal": True, "key_lengths": integers([LONG, 17])}
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(backend, q, k, v, **options)
    with torch.cuda.graph(graph, stream=stream):
        out = run(backend, q, k, v, **options)
    options["key_lengths"].fill_(200)
    graph.replay()
    assert relative_error(out, exact(q, k, v, **options)) < 1e-5


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in tensors made inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.alive.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


MEMORY_CASES = {
    "causal": lambda n: (make(n, batch=1, heads=1), {"causal": True}),
    "fewer queries": lambda n: (make(n - 1, n, batch=1, heads=1), {"causal": True}),
    "grouped": lambda n: (make(n, batch=1, heads=2, kv_heads=1), {}),
    "value width": lambda n: (make(n, batch=1, heads=1, value_dim=5), {}),
    "strided": lambda n: ([x[..., ::2] for x in make(n, batch=1, heads=1, dim=16)], {}),
    "dropout": lambda n: (make(n, batch=1, heads=1), {"dropout": 0.1, "causal": True}),
    "bias": lambda n: (make(n, batch=1, heads=1), {"bias": randn(n)}),
    "segments": lambda n: (make(n, batch=1, heads=1), {"segments": documents(n)[:1]}),
}


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_memory_is_linear_in_length(backend, case):
    def peak(length):
        inputs, options = MEMORY_CASES[case](length)
        with PeakMemory() as memory:
            run(backend, *inputs, **options).sum().backward()
        return memory.peak

    assert peak(6 * BLOCK) < 4 * peak(2 * BLOCK)  # Linear growth gives 3, and quadratic 9.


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
    packed = randn(2, LONG, 4 + 2 * kv_heads, 8, dtype=torch.float16)
    inputs = packed.split([4, kv_heads, kv_heads], dim=2)
    ops.attention(*inputs, causal=causal)
    [(args, kwargs)] = sdpa_calls
    assert [x.data_ptr() for x in args] == [x.data_ptr() for x in inputs]
    assert kwargs["attn_mask"] is None
    assert kwargs["is_causal"] == causal


def test_keys_outside_the_window_are_skipped(sdpa_calls):
    run("sdpa", *make(3 * BLOCK, heads=1), causal=True, window=10)
    assert [k.shape[2] for (_, k, _), _ in sdpa_calls] == [BLOCK, BLOCK + 9, BLOCK + 9]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.zeros(2, 5, 8)),
        ("q", torch.zeros(2, 5, 4, 8, dtype=torch.int64)),
        ("q", torch.zeros(2, 5, 4, 0)),
        ("k", torch.zeros(2, 5, 3, 8)),
        ("k", torch.zeros(2, 5, 4, 7)),
        ("k", torch.zeros(2, 5, 4, 8, device="meta")),
        ("v", torch.zeros(2, 6, 4, 8)),
        ("causal", "yes"),
        ("window", 0),
        ("window", 2.5),
        ("window", (3, 0)),
        ("bias", torch.zeros(3, 5, 5)),
        ("bias", torch.zeros(1, 1, 1, 5, 5)),
        ("bias", torch.zeros(5, 5, dtype=torch.int64)),
        ("bias", torch.zeros(5, 5, device="meta")),
        ("segments", torch.zeros(2, 5)),
        ("segments", torch.zeros(2, 5, dtype=torch.bool)),
        ("segments", torch.zeros(5, dtype=torch.int64)),
        ("key_lengths", torch.zeros(3, dtype=torch.int64)),
        ("dropout", 1.0),
        ("scale", math.nan),
    ],
)
def test_errors_name_the_argument(name, value):
    arguments = {name: torch.zeros(2, 5, 4, 8) for name in "qkv"} | {name: value}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ops.attention(**arguments)
