"""The public filters, and the mixers that take a part of the user's choice."""

import math
from functools import partial

import pytest
import torch

from hyenakit import layers
from hyenakit.layers import filters
from hyenakit.ops.runtime.usage import record_backends
from tests.layers import own
from tests.layers.mixers import exact, inputs
from tests.support import DEVICE, relative_error

FILTERS = {
    "explicit": partial(filters.ExplicitFilter, taps=5, groups=2),
    "implicit": partial(filters.ImplicitFilter, max_length=20),
    "modal": filters.ModalFilter,
    "ssm": partial(filters.DiagonalSSM, groups=4),
    "own": own.Decay,
}


@pytest.mark.parametrize("name", FILTERS)
def test_long_conv_is_the_sum_over_its_impulse_response_plus_skip(name):
    layer, x = layers.LongConv(8, FILTERS[name], device=DEVICE), inputs(2, 20)
    k = layer.filter.impulse_response(20).double()
    skip = (layer.filter.skip if layer.skip is None else layer.skip).flatten().double()
    t = torch.arange(20, device=DEVICE)
    want = torch.einsum("cts,bsc->btc", k[:, t[:, None] - t].tril(), x.double())
    assert relative_error(layer(x), want + skip.repeat_interleave(8 // len(skip)) * x) < 1e-5


def test_a_users_filter_runs_on_the_kernels_and_stays_float32():
    pytest.importorskip("triton")
    layer = layers.LongConv(2, own.Decay, backend="triton", device=DEVICE).half()
    x = torch.randn(1, 40, 2, device=DEVICE).half()
    with record_backends() as used:
        y = layer(x)
    assert (used, layer.filter.weight.dtype) == ({"fft_conv": {"triton"}}, torch.float32)
    assert relative_error(y, exact(layer, x)) < 3e-3
    assert not layers.param_groups(layer, 0.1)[0]["params"]


def test_bidirectional_sums_two_mixers_one_each_way():
    layer, x = layers.Bidirectional(8, own.RunningSum, device=DEVICE), inputs(2, 9)
    later = x.double().sum(1, keepdim=True) - x.double().cumsum(1) + x
    want = layer.mixer.gain * x.double().cumsum(1) + layer.reverse.gain * later
    assert layer.mixer.gain is not layer.reverse.gain
    assert relative_error(layer(x), want) < 1e-5


@pytest.mark.parametrize(
    ("mixer", "parameter"),
    [
        (layers.H3, "ssm.log_step"),
        (layers.S4D, "ssm.log_step"),
        (layers.HyenaLI, "filter.log_decay"),
    ],
)
def test_steps_start_and_restart_in_their_range(mixer, parameter):
    first = mixer(256, step_range=(2, 8))
    second = mixer(256, **first.settings())
    second.reset_parameters()
    for logs in (layer.get_parameter(parameter) for layer in (first, second)):
        assert math.log(2) <= logs.min() < math.log(2.2) < math.log(7.5) < logs.max() <= math.log(8)


class Short(own.Decay):
    def impulse_response(self, length):
        return super().impulse_response(length)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filters.ModalFilter(4, step_range=0.1), "step_range must be two numbers"),
        (lambda: layers.H3(4, step_range=(0.1, 0.01)), "step_range must have 0 < least"),
        (lambda: filters.DiagonalSSM(4, groups=3), "groups must divide channels=4"),
        (lambda: filters.ExplicitFilter(4, taps=0), "taps must be at least 1"),
        (lambda: layers.Hyena(4, max_length=8, order=10**8), "order must be at most 64"),
        (lambda: layers.LongConv(4, filters.ModalFilter(4)), "filter must be a class or function"),
        (lambda: layers.LongConv(4, layers.H3), "filter must make a Filter, but made a H3"),
        (lambda: layers.Bidirectional(4, own.Centred), "mixer must be causal, but Centred is not"),
        (
            lambda: type("Mine", (filters.ModalFilter,), {"impulse_response": torch.ones}),
            "that of Mine would be ignored; subclass Filter",
        ),
        (lambda: layers.LongConv(4, own.Decay).init_state(1), "max_length is required: Decay"),
        (
            lambda: layers.LongConv(4, Short)(torch.ones(1, 3, 4)),
            r"impulse_response\(length\) must",
        ),
    ],
)
def test_bad_parts_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
