"""On the kernels, `advance` rounds a chunk's length up, and the state does not see the padding."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hyenakit import layers, ops
from hyenakit.ops.runtime import planning
from hyenakit.ops.runtime.dispatch import OPS
from hyenakit.ops.runtime.usage import record_backends
from tests.layers.mixers import MIXERS, exact, padded_rows, streamed
from tests.layers.test_kernels import LIMIT, assert_each_row_alone, half, mixers, on_triton
from tests.support import DEVICE, relative_error

CONVOLUTIONS = [name for name in MIXERS if "attention" not in name]
# Padded to the end of one of `modal_conv`'s chunks, and into the middle of one; and not at all.
SIZES = [61, 67, 32, 17]


def filling(advance, layer, x, sizes):
    """From a state that has room for x and no more."""
    state, outputs = layer.init_state(*x.shape[:2]), []
    for chunk in x.split(sizes, 1):
        y, state = advance(chunk.contiguous(), state)
        outputs.append(y)
    return torch.cat(outputs, 1)


@pytest.fixture
def convolved_lengths(monkeypatch):
    lengths = []

    def noting(prepare):
        return lambda u, *args, **options: (
            lengths.append(u.shape[2]) or prepare(u, *args, **options)
        )

    for name in ("fft_conv", "fir_conv", "modal_conv"):
        monkeypatch.setattr(OPS[name], "prepare", noting(OPS[name].prepare))
    monkeypatch.setattr(planning, "cache", {})
    return lengths


@mixers(CONVOLUTIONS, interpreted=["h3", "hyena", "hyena-li"])
def test_every_convolution_gets_a_round_length(name, convolved_lengths):
    layer, x = half(name, 2, sum(SIZES))
    with on_triton():
        y = filling(layer.advance, layer, x, SIZES)
    assert {length % 16 for length in convolved_lengths} == {0}
    assert relative_error(y, exact(layer, x)) < LIMIT


@pytest.mark.parametrize(("batch", "length"), [(1, 4093), (8, 509), (1, 4099), (8, 515)])
@mixers(["s4d", "hyena-li"], interpreted=["s4d"])
def test_a_chunk_may_end_just_before_or_after_a_tile(name, batch, length):
    layer, x = half(name, batch, length + 20)
    with on_triton():
        y = filling(layer.advance, layer, x, [length, 20])
    assert relative_error(y[:, length:], exact(layer, x)[:, length:]) < LIMIT


@mixers(CONVOLUTIONS, interpreted=["h3", "hyena"])
def test_a_mask(name):
    (layer, x), mask = half(name, 2, 80), padded_rows(80)[:2]
    with on_triton():
        y = streamed(layer, x, [61, 19], mask)
    assert_each_row_alone(layer, x, y, mask)


@mixers(CONVOLUTIONS, interpreted=["h3", "hyena"])
def test_gradients_cross_the_state(name):
    layer, x = half(name, 2, 80)
    wide, wide_x = copy.deepcopy(layer).double(), x.double().requires_grad_()
    layers.set_backend(wide, "reference")
    with on_triton(), torch.enable_grad():
        y = filling(layer.advance, layer, x.requires_grad_(), [61, 19])[:, 61:]
    grad = torch.randn_like(y)
    got = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    want = torch.autograd.grad(wide(wide_x)[:, 61:], [wide_x, *wide.parameters()], grad.double())
    assert relative_error(got[0][:, :61], want[0][:, :61]) < 2 * LIMIT
    flat = [torch.cat([g.flatten() for g in grads[1:]]) for grads in (got, want)]
    assert relative_error(*flat) < 2 * LIMIT


@pytest.mark.parametrize("name", ["hyena", "attention"])
def test_only_real_positions_count_against_the_room(name):
    layer, x = half(name, 1, 18)
    with pytest.raises(ValueError, match="no room for 18 more"):
        layer.advance(x, layer.init_state(1, 17))


def test_a_backend_of_your_own_gets_no_new_keyword(monkeypatch):
    def own(u, log_poles, residues, skip, *, pre_gate=None, post_gate=None, state=None):
        options = {"pre_gate": pre_gate, "post_gate": post_gate, "state": state}
        return ops.modal_conv(u, log_poles, residues, skip, **options, backend="reference")

    monkeypatch.setattr(OPS["modal_conv"], "backends", dict(OPS["modal_conv"].backends))
    ops.register_backend("modal_conv", "own", own)
    layer, x = half("h3", 2, 80)
    layers.set_backend(layer, {"modal_conv": "own", "padding": "triton"})
    with torch.no_grad(), record_backends() as used:
        y = streamed(layer, x, [61, 19])
    assert ("own" in used["modal_conv"], used["padding"]) == (True, {"triton"})
    assert relative_error(y, exact(layer, x)) < LIMIT


def test_more_modes_than_the_kernels_take():
    layer, x = layers.S4D(2, d_state=130, device=DEVICE).half(), half("s4d", 2, 80)[1][..., :2]
    layers.set_backend(layer, {"padding": "triton"})
    with torch.no_grad(), record_backends() as used:
        y = streamed(layer, x, [61, 19])
    assert (used["modal_conv"], used["padding"]) == ({"reference"}, {"triton"})
    assert relative_error(y, exact(layer, x)) < LIMIT


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["h3", "hyena"])
def test_chunks_share_compiled_graphs(name, compiler):
    """At most one for the first length, one for those that are round, and one for the others."""
    torch.compiler.reset()
    sizes = [19, 21, 32, 5, 16, 48, 51]
    (layer, x), counter = half(name, 2, sum(sizes)), CompileCounterWithBackend(compiler)
    if DEVICE == "cuda":
        layers.set_backend(layer, "auto")  # The compiler then does the padding itself.
    with torch.no_grad():
        y = filling(torch.compile(layer.advance, fullgraph=True, backend=counter), layer, x, sizes)
    assert relative_error(y, exact(layer, x)) < LIMIT
    assert counter.frame_count <= 3
    assert "hyenakit.fir_conv" in counter.graphs[-1].code
