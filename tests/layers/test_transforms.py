"""Mixers under `torch.func`, tracing and exporting, and inside a `transformers` model."""

from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap

from hyenakit import layers
from tests.layers import own
from tests.layers.mixers import BIDIRECTIONAL, MIXERS, build, inputs, padded_rows
from tests.support import DEVICE, relative_error

# These have each kind of filter between them, and the rest are slow tests.
QUICK = ["h3", "hyena-order-3", "hyena-bidirectional", "attention-local"]
every_mixer = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in MIXERS | BIDIRECTIONAL],
)
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs torch.jit.trace")


@every_mixer
def test_per_sample_gradients_with_a_mask_for_each_sample(name):
    layer, mask = build(name), padded_rows(11)
    layers.set_backend(layer, "reference")
    x = inputs(*mask.shape).masked_fill(~mask[..., None], torch.nan)

    def loss(weights, x, mask):
        y = functional_call(layer, weights, x[None], {"mask": mask[None]})[0]
        return y.sin().sum(), y

    weights = dict(layer.named_parameters())
    grads, y = vmap(grad(loss, has_aux=True), (None, 0, 0))(weights, x, mask.float())
    assert relative_error(y, layer(x, mask=mask)) < 1e-4
    want = torch.autograd.grad(loss(weights, x[2], mask[2])[0], list(weights.values()))
    got, want = (
        torch.cat([g.flatten() for g in gs]) for gs in ([g[2] for g in grads.values()], want)
    )
    assert relative_error(got, want) < 1e-4


def test_vmap_over_the_segments_of_a_users_filter():
    layer, x = layers.LongConv(8, own.Decay, device=DEVICE), inputs(4, 13)
    segments = torch.randint(-1, 2, (4, 13), device=DEVICE)
    y = vmap(lambda x, s: layer(x, segments=s))(x.view(2, 2, 13, 8), segments.view(2, 2, 13))
    assert relative_error(y.flatten(0, 1), layer(x, segments=segments)) < 1e-5


@every_mixer
def test_jvp_with_a_mask_equals_a_finite_difference(name):
    masked = partial(build(name).double(), mask=padded_rows(9))
    x, tangent = (inputs(5, 9).double() for _ in range(2))
    want = (masked(x + 1e-6 * tangent) - masked(x - 1e-6 * tangent)) / 2e-6
    assert relative_error(jvp(masked, (x,), (tangent,))[1], want) < 1e-6


def test_attention_in_several_blocks_takes_the_transforms():
    masked = partial(build("attention").double(), mask=padded_rows(300)[:1])
    x = inputs(1, 300).double().requires_grad_()
    (want,) = torch.autograd.grad(masked(x).sum(), x)
    assert relative_error(vmap(grad(lambda x: masked(x).sum()))(x[None])[0], want) < 1e-9
    assert relative_error(jvp(masked, (x,), (want,))[1].sum(), want.square().sum()) < 1e-9


@every_mixer
@needs_trace
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_is_refused(name):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would fix the length"):
        torch.jit.trace(build(name), inputs(1, 24))


@needs_trace
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_a_filter_alone_is_refused():
    for filter in (layers.filters.ImplicitFilter(4, 64), own.Decay(4)):
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would fix the length"):
            torch.jit.trace(filter, torch.randn(1, 4, 24))


def test_exporting_which_the_refusal_advises_works():
    layer, x = build("hyena"), inputs(1, 24)
    assert relative_error(torch.export.export(layer, (inputs(1, 24),)).module()(x), layer(x)) < 1e-5
