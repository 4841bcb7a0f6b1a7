"""A new filter, which every command then takes. From this folder:

hyenakit train --import own_filter data.path=../README.md output=runs/waves \
    +model.mixers.waves._target_=LongConv +model.mixers.waves.filter._target_=DampedWaves \
    +model.mixers.waves.filter.shortest=3.0 'model.pattern=[waves]' model.depth=2
hyenakit score --import own_filter runs/waves/model ../CONTRIBUTING.md --window 128
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

import hyenakit
from hyenakit.layers import LongConv
from hyenakit.layers.filters import Filter


@hyenakit.register_layer  # A saved model now records this class's name and keywords.
class DampedWaves(Filter):
    """k[t] = exp(-rate * t) * cos(2 pi t / period), with periods from `shortest` to `longest`."""

    def __init__(self, channels: int, *, shortest: float = 2.0, longest: float = 64.0) -> None:
        super().__init__()
        self.shortest, self.longest = shortest, longest
        self.log_rate = nn.Parameter(torch.empty(channels, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.log_rate, math.log(0.05), math.log(2.0))

    def impulse_response(self, length: int) -> Tensor:
        """(channels, length). Padding, packing, streaming and the kernels all follow from it."""
        lags = torch.arange(length, device=self.log_rate.device)
        spread = torch.linspace(0, 1, len(self.log_rate), device=lags.device)[:, None]
        periods = self.shortest * (self.longest / self.shortest) ** spread
        return torch.exp(-self.log_rate.exp() * lags) * torch.cos(math.tau * lags / periods)


if __name__ == "__main__":
    print("passed:", *hyenakit.testing.check_mixer(partial(LongConv, filter=DampedWaves)))
