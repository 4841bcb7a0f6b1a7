"""Layers such as a user writes, right and wrong."""

import torch
from torch import nn

from hyenakit import State, layers
from hyenakit.layers.filters import ExplicitFilter, Filter, ModalFilter


class Decay(Filter):
    def __init__(self, channels, slowest=0.1):
        super().__init__()
        self.slowest, self.weight = slowest, nn.Parameter(torch.randn(channels, 1))

    def impulse_response(self, length):
        return self.weight * torch.exp(-self.slowest * torch.arange(length).to(self.weight))


class Centred(layers.Mixer):
    """It knows nothing of masks, and sees the future."""

    causal = False

    def mix(self, x):
        return x - x.mean(1, keepdim=True) / 2


class Nested(layers.Mixer):
    """A mixer of ours, then a filter on more channels than d_model."""

    def __init__(self, d_model):
        super().__init__(d_model)
        self.inner, self.wide = layers.Attention(d_model, heads=1), ModalFilter(2 * d_model)

    def mix(self, x, context):
        y = self.wide(torch.cat([self.inner.mix(x, context), x], 2).mT, context=context)
        return sum(y.mT.chunk(2, 2))


class Forgetful(layers.Mixer):
    """It keeps the context from its filter."""

    def __init__(self, d_model):
        super().__init__(d_model)
        self.filter = ExplicitFilter(d_model, 3)

    def mix(self, x, context):
        return self.filter(x.mT).mT


class RunningSum(nn.Module):
    """It holds its state in ours."""

    def __init__(self, d_model):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(d_model))

    def forward(self, x):
        return self.gain * x.cumsum(1)

    def init_state(self, batch, max_length):
        return State({"total": self.gain.new_zeros(batch, 1, len(self.gain))})

    def advance(self, x, state):
        totals = state["total"] + x.cumsum(1)
        return self.gain * totals, State({"total": totals[:, -1:]})


class Function(nn.Module):
    """`function(x)`, through a gain that starts at zero, as many do."""

    def __init__(self, d_model, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.zeros(d_model))

    def forward(self, x):
        return x + self.gain * self.function(x)


class Averages(Function):
    def __init__(self, d_model):
        super().__init__(d_model, lambda x: x.mean(1, keepdim=True))


class PeeksAhead(Function):
    def __init__(self, d_model):
        super().__init__(d_model, lambda x: nn.functional.pad(x.detach(), (0, 0, -1, 1)))


class SwapsPairs(Function):
    def __init__(self, d_model):
        super().__init__(d_model, lambda x: x.unflatten(1, (-1, 2)).flip(2).flatten(1, 2))


class BatchNormed(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class WrapsBothWays(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.inner = layers.Hyena(d_model, max_length=64, causal=False)

    def forward(self, x):
        return self.inner(x)


class WrapsOneWay(nn.Sequential):
    """Causal, though an FFT's rounding and dropout both disturb its outputs."""

    def __init__(self, d_model):
        super().__init__(layers.Hyena(d_model, max_length=64), nn.Dropout(0.5))
