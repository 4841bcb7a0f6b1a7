"""A user's layers, written from the manual of release 0.1.0. They must work without an edit."""

import torch
from torch import nn

from hyenakit.layers import H3, HyenaSE


class RunningMean(nn.Linear):
    """Only `forward(x)`, so it does not stream."""

    def __init__(self, d_model):
        super().__init__(d_model, d_model)

    def forward(self, x):
        counts = torch.arange(1, x.shape[1] + 1, device=x.device)
        return super().forward(x.cumsum(1) / counts[:, None])


class Average:
    """A state with `clone()`, which is all that the manual asks of one."""

    def __init__(self, value):
        self.value = value

    def clone(self):
        return Average(self.value.clone())


class MovingAverage(nn.Module):
    """Streams with a state of its own, and takes a mask."""

    def __init__(self, d_model):
        super().__init__()
        self.rate = nn.Parameter(torch.randn(d_model))

    def forward(self, x, mask=None):
        return self.advance(x, self.init_state(len(x), None), mask=mask)[0]

    def init_state(self, batch, max_length):
        return Average(self.rate.new_zeros(batch, len(self.rate)))

    def advance(self, x, state, mask=None):
        real = torch.ones_like(x) if mask is None else mask[..., None].to(x)
        y = [state.value]
        for t in range(x.shape[1]):
            y.append(y[-1].lerp(x[:, t], real[:, t] * self.rate.sigmoid()))
        return torch.stack(y[1:], 1) * real, Average(y[-1])


class Delay(nn.Module):
    """Its state is a bare tensor, and it knows nothing of masks."""

    def __init__(self, d_model):
        super().__init__()
        self.first = nn.Parameter(torch.randn(1, 1, d_model))

    def forward(self, x):
        return self.advance(x, self.init_state(len(x), None))[0]

    def init_state(self, batch, max_length):
        return self.first.repeat(batch, 1, 1)

    def advance(self, x, state):
        return torch.cat([state, x[:, :-1]], 1), x[:, -1:]


class Wrapper(nn.Module):
    """Holds one of hyenakit's mixers, and hands its state on."""

    def __init__(self, d_model):
        super().__init__()
        self.inner = HyenaSE(d_model)

    def forward(self, x, **options):
        return self.inner(x, **options).tanh()

    def init_state(self, batch, max_length):
        return self.inner.init_state(batch, max_length)

    def advance(self, x, state, **options):
        y, state = self.inner.advance(x, state, **options)
        return y.tanh(), state


class Halved(H3):
    """A subclass of a public mixer that changes both ways in. Each must halve only once."""

    def __init__(self, d_model):
        super().__init__(d_model, d_state=4)

    def forward(self, x, *, mask=None, segments=None):
        return super().forward(x, mask=mask, segments=segments) / 2

    def advance(self, x, state, *, mask=None):
        y, state = super().advance(x, state, mask=mask)
        return y / 2, state


def square(d_model):
    """A feed-forward layer."""
    return nn.Sequential(nn.Linear(d_model, d_model), nn.ReLU())


# The keywords of `load` for each model that has such layers.
FACTORIES = {
    "own-forward": {"mixers": {"mean": RunningMean}, "ffn": square},
    "own-state": {"mixers": {"average": MovingAverage, "wrapper": Wrapper}},
    "own-tensor-state": {"mixers": {"delay": Delay}},
    "own-subclass": {"mixers": {"halved": Halved}},
}
