"""The two ops that only layers call: Hyena's filter network and the input projection."""

import pytest
import torch

from hyenakit import ops
from hyenakit.ops.runtime.usage import record_backends
from tests.support import DEVICE, TOLERANCE, relative_error

HALF_DTYPES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    return request.param


def run(op, backend, *args):
    with record_backends() as used:
        result = op(*args, backend=backend)
    assert used == {op.__name__: {backend}}
    return result


def draw(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape)).to(DEVICE, dtype).requires_grad_()


def assert_matches(got, want, inputs, tolerance):
    grads = [torch.randn_like(y) for y in got]
    for y, exact in zip(got, want, strict=True):
        assert relative_error(y, exact) <= tolerance
    got_grads = torch.autograd.grad(got, inputs, grads)
    want_grads = torch.autograd.grad(want, inputs, [grad.double() for grad in grads])
    for grad, exact in zip(got_grads, want_grads, strict=True):
        assert relative_error(grad, exact) <= 2 * tolerance


def filter_arguments(length, inputs, width, rows, shift=0.0):
    fan_ins = [inputs, width, width]
    return (
        draw(length, inputs).detach(),
        [draw(width, n, scale=0.1 / n**0.5) for n in fan_ins],
        [draw(width, scale=0.1) for _ in fan_ins],
        (10 + draw(width)).detach().requires_grad_(),
        draw(rows, width),
        torch.rand(rows, device=DEVICE) / max(length, 1),
        torch.rand(rows, device=DEVICE),
        shift,
    )


@pytest.mark.parametrize(
    "sizes", [(0, 5, 64, 3), (1, 5, 64, 3), (197, 3, 24, 111, 0.05), (1104, 33, 64, 64)], ids=str
)
def test_hyena_filter(backend, sizes):
    features, weights, biases, frequency, readout, decay, gain, shift = args = filter_arguments(
        *sizes
    )
    hidden = features.double().T
    for weight, bias in zip(weights, biases, strict=True):
        hidden = torch.sin(frequency.double()[:, None] * (weight.double() @ hidden + bias[:, None]))
    lags = torch.arange(len(features), device=DEVICE)
    want = (torch.exp(-decay.double()).unsqueeze(1) ** lags + shift) * (readout.double() @ hidden)
    want = gain[:, None] * want
    got = run(ops.hyena_filter, backend, *args)
    trained = [*weights, *biases, frequency, readout]
    assert_matches([got], [want], trained, TOLERANCE[torch.float32])


def test_hyena_filter_leaves_wide_networks_to_the_reference():
    verdict = ops.explain("hyena_filter", *filter_arguments(8, 5, 65, 3))
    assert verdict.chosen == "reference"
    assert "width of 64" in verdict.verdicts["triton"]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("sizes", [(0, 8, 8), (1, 3, 3), (197, 111, 37), (528, 72, 48)], ids=str)
def test_projection(backend, sizes, biased, dtype):
    tokens, width, channels = sizes
    storage, weight = draw(tokens * width + 1, dtype=dtype), draw(3 * channels, width, dtype=dtype)
    x = storage[1:].view(tokens, width)  # At an odd offset.
    bias = draw(3 * channels, scale=width**0.5, dtype=dtype) if biased else None
    want = x.double() @ weight.double().T + (bias.double() if biased else 0)
    got = run(ops.projection, backend, x, weight, bias, 3)
    trained = [storage, weight, bias] if biased else [storage, weight]
    assert_matches(got, want.T.chunk(3), trained, TOLERANCE[dtype])


def test_operators_are_registered_soundly():
    features, weights, biases, frequency, readout, decay, gain, _ = filter_arguments(16, 5, 64, 16)
    parameters = [weights[0], biases[0], frequency]
    torch.library.opcheck(
        torch.ops.hyenakit.hyena_filter, (features, readout, parameters, decay, gain, 0.0)
    )
    operands = [draw(*shape, dtype=torch.float16).detach() for shape in [(5, 8), (16, 8), (16,)]]
    torch.library.opcheck(torch.ops.hyenakit.biased_product, operands)
