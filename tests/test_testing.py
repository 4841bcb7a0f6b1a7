"""`check_mixer` passes our mixers and a user's, and finds each kind of fault."""

from functools import partial

import pytest
import torch
from torch import nn

from hyenakit import State, layers
from hyenakit.layers import filters
from hyenakit.testing import check_mixer
from tests.layers import own
from tests.layers.mixers import BIDIRECTIONAL, MIXERS
from tests.release import own_layers as released
from tests.support import DEVICE

check = partial(check_mixer, d_model=8, length=16, device=DEVICE)
ALL = "shape causality padding packing streaming state"
BOTH_WAYS = "shape padding packing"


def long_conv(filter, **keywords):
    return partial(layers.LongConv, filter=partial(filter, **keywords))


RIGHT = {
    **{name: (factory, ALL) for name, factory in MIXERS.items()},
    **{name: (factory, BOTH_WAYS) for name, factory in BIDIRECTIONAL.items()},
    "explicit": (long_conv(filters.ExplicitFilter, taps=5, groups=2, bias=True), ALL),
    "implicit": (long_conv(filters.ImplicitFilter, max_length=14), ALL),
    "two-sided": (long_conv(filters.ImplicitFilter, max_length=16, causal=False), BOTH_WAYS),
    "ssm": (long_conv(filters.DiagonalSSM, modes=2, groups=4), ALL),
    "own-filter": (long_conv(own.Decay), ALL),
    "own-mix": (own.Centred, BOTH_WAYS),
    "nested": (own.Nested, ALL),
    "own-state": (own.RunningSum, "shape causality streaming state"),
    "bare": (released.RunningMean, "shape causality"),
    "tensor-state": (released.Delay, "shape causality streaming"),
    "subclass": (released.Halved, ALL),
    "dropout": (own.WrapsOneWay, "shape causality"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_mixer_passes_all_that_it_offers(name):
    factory, checks = RIGHT[name]
    before = torch.get_rng_state()
    assert check(factory) == checks.split()
    assert torch.equal(torch.get_rng_state(), before)


class IgnoresTheMask(own.RunningSum):
    def forward(self, x, mask=None):
        return super().forward(x) * (1 if mask is None else mask[..., None])


class JoinsDocuments(layers.HyenaSE):
    def forward(self, x, segments=None):
        return super().forward(x, mask=None if segments is None else segments >= 0)


class LosesItsState(own.RunningSum):
    def advance(self, x, state):
        return super().advance(x, state)[0], state


class StartsFromOne(own.RunningSum):
    def init_state(self, batch, max_length):
        return State({"total": 1 + super().init_state(batch, max_length)["total"]})

    def forward(self, x):
        return super().forward(x) + self.gain


class Normalised(own.Decay):
    def impulse_response(self, length):
        return super().impulse_response(length) / length


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda d: nn.Linear(d, 3), "Linear fails shape: an input of shape"),
        (partial(own.Function, function=lambda x: x.mean(0)), "fails shape: a row in a batch"),
        (own.Averages, "fails causality: an output depends on a later input"),
        (own.PeeksAhead, "fails causality"),
        (own.BatchNormed, "fails causality"),
        (long_conv(Normalised), "fails causality: the first 1 outputs"),
        (IgnoresTheMask, "fails padding: the output with mask"),
        (own.Forgetful, "fails padding: the output with mask"),
        (JoinsDocuments, "fails packing: the output with segments"),
        (LosesItsState, "fails streaming: advance over chunks"),
        (StartsFromOne, "fails state: a row after reset"),
    ],
)
def test_a_fault_is_named(factory, message):
    with pytest.raises(AssertionError, match=message):
        check(factory)


def test_a_caller_who_has_turned_gradients_off_gets_the_same_verdict():
    with torch.no_grad():
        assert check(layers.HyenaSE) == ALL.split()
