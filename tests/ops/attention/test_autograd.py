"""Attention as training uses it: any layout, partial gradients, autocast and checkpointing."""

from itertools import product

import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.attention.cases import TRITON, assert_matches, cases, randn
from tests.ops.attention.oracle import exact
from tests.support import DEVICE

# Each makes a (2, 43, 2, 16) tensor from a function that makes contiguous ones.
LAYOUTS = {
    "packed": lambda new: new(2, 43, 3, 2, 16)[:, :, 1],
    "head-major": lambda new: new(2, 2, 43, 16).transpose(1, 2),
    "sliced": lambda new: new(2, 86, 2, 32)[:, ::2, :, ::2],
    "transposed": lambda new: new(16, 2, 43, 2).permute(3, 2, 1, 0),
    "expanded": lambda new: new(1, 43, 1, 16).expand(2, -1, 2, -1),
    "odd offset": lambda new: new(2 * 43 * 2 * 16 + 1)[1:].view(2, 43, 2, 16),
    "odd stride": lambda new: new(2, 43, 2, 17)[..., :16],
    "constant": lambda new: new(1).expand(2, 43, 2, 16),
}
INPUT_LAYOUTS = [name for name in LAYOUTS if name != "constant"]


def laid_out(backend, layout):
    return LAYOUTS[layout](lambda *shape: randn(*shape, dtype=backend.dtypes[0]))


@cases("layout window", product(INPUT_LAYOUTS, [None, 9]), triton=product(INPUT_LAYOUTS, [9]))
def test_input_layouts(backend, layout, window):
    backend.check(*(laid_out(backend, layout) for _ in range(3)), causal=True, window=window)


@cases("layout", ["transposed", "constant"])
def test_output_gradient_layouts(backend, layout):
    backend.check(*backend.make(43), grad=laid_out(backend, layout).detach(), causal=True)


@cases("trained", ["q", "k", "v", "bias"], triton=["bias"])
def test_one_input_needs_a_gradient(backend, trained):
    tensors = [*backend.make(backend.long, batch=1, heads=1), randn(backend.long, backend.long)]
    inputs = zip(["q", "k", "v", "bias"], tensors, strict=True)
    backend.check(**{name: x if name == trained else x.detach() for name, x in inputs})


@cases("dropout", [0.0, 0.5])
def test_backward_twice(backend, dropout):
    inputs = backend.make(backend.long, batch=1, heads=1)
    before = [x.clone() for x in inputs]
    loss = backend.run(*inputs, causal=True, dropout=dropout).square().sum()
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert all(map(torch.equal, inputs, before))


@cases("window recompute", product([None, 30], [False, True]), triton=[(30, True)])
def test_autocast_with_mixed_dtypes(backend, window, recompute):
    dtype = backend.dtypes[0] if backend is TRITON else torch.bfloat16
    q, k, v = backend.make(backend.long, batch=1, heads=1, dtype=dtype)

    def attend(q, k, v):
        return backend.run(q.float(), k, v.float(), causal=True, window=window)

    with torch.autocast(DEVICE, dtype):
        got = checkpoint(attend, q, k, v, use_reentrant=False) if recompute else attend(q, k, v)
    assert got.dtype == dtype
    assert_matches(got, exact(q, k, v, causal=True, window=window), [q, k, v])


@cases()
def test_checkpointing_repeats_the_dropout_mask(backend):
    inputs = backend.make(43, batch=1, heads=1)

    def gradients(wrap):
        torch.manual_seed(1)
        out = wrap(lambda *qkv: backend.run(*qkv, dropout=0.5))
        return torch.autograd.grad(out.sum(), inputs)

    recomputed = gradients(lambda attend: checkpoint(attend, *inputs, use_reentrant=False))
    torch.testing.assert_close(recomputed, gradients(lambda attend: attend(*inputs)))


@cases()
def test_inference_mode_then_training(backend):
    inputs = backend.make(backend.long, batch=1, heads=1)
    with torch.inference_mode():
        inferred = backend.run(*inputs, window=30)
    torch.testing.assert_close(inferred, backend.check(*inputs, window=30))
