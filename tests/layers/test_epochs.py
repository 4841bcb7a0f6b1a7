"""Single positions through a long filter, which on a CPU go in epochs."""

import pytest
import torch

from hyenakit import layers
from hyenakit.ops.runtime.dispatch import OPS, Backend
from tests.layers.mixers import ROOM, build, exact
from tests.support import DEVICE, relative_error

WIDTH = 6


class Ramp(layers.filters.Filter):
    """It gives only its impulse response, which never fades."""

    def __init__(self, channels):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.rand(channels, 1))

    def impulse_response(self, length):
        return torch.cos(self.rate * torch.arange(length, device=self.rate.device))


@pytest.fixture(params=["hyena", "hyena-order-3", "own"])
def layer(request):
    own = request.param == "own"
    return layers.LongConv(WIDTH, Ramp).to(DEVICE) if own else build(request.param, WIDTH)


@torch.no_grad()
def stepped(layer, x, state, mask=None):
    outputs = []
    for t in range(x.shape[1]):
        y, state = layer.advance(x[:, [t]], state, mask=None if mask is None else mask[:, [t]])
        outputs.append(y)
    return torch.cat(outputs, 1), state


def test_steps_fill_the_state_across_epochs_from_prompts_of_different_lengths(layer):
    x = torch.randn(3, ROOM, WIDTH, device=DEVICE)
    mask = torch.ones(3, ROOM, dtype=torch.bool, device=DEVICE)
    mask[1, :7] = mask[2, 3:20] = mask[2, 50:150:3] = False
    x[~mask] = torch.nan
    with torch.no_grad():
        prompt, state = layer.advance(x[:, :20], layer.init_state(3, ROOM), mask=mask[:, :20])
    y = torch.cat([prompt, stepped(layer, x[:, 20:], state, mask[:, 20:])[0]], 1)
    for row, real in enumerate(mask):
        assert relative_error(y[row, real], exact(layer, x[row, real][None])[0]) < 1e-5


def test_an_epoch_survives_a_chunk_select_and_reset(layer):
    x = torch.randn(2, 130, WIDTH, device=DEVICE)
    _, state = stepped(layer, x[:, :5], layer.init_state(2, ROOM))
    with torch.no_grad():
        _, state = layer.advance(x[:, 5:15], state)
    x, state = x[[1, 0, 1]], state.select([1, 0, 1])
    middle, state = stepped(layer, x[:, 15:30], state)
    last, _ = stepped(layer, x[:, 30:], state.reset(torch.tensor([False, False, True])))
    want = exact(layer, x)
    assert relative_error(middle, want[:, 15:30]) < 1e-5
    assert relative_error(last[:2], want[:2, 30:]) < 1e-5
    assert relative_error(last[2:], exact(layer, x[2:, 30:])) < 1e-5


@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_cpu_few_steps_convolve(autocast, monkeypatch):
    lengths, reference = [], OPS["fft_conv"].backends["reference"].run

    def counted(u, *args, **options):
        lengths.append(u.shape[2])
        return reference(u, *args, **options)

    layer, x = build("hyena", WIDTH).cpu(), torch.randn(1, ROOM, WIDTH)
    want = exact(layer, x)
    monkeypatch.setitem(OPS["fft_conv"].backends, "reference", Backend(counted))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y, _ = stepped(layer, x, layer.init_state(1))
    assert relative_error(y, want) < (2e-2 if autocast else 1e-5)
    assert 2 < len(lengths) < ROOM**0.5
