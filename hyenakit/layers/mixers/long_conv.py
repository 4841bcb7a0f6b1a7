"""Any filter as a mixer."""

import torch
from torch import Tensor, nn

from hyenakit.layers.base import Device, set_backend
from hyenakit.layers.context import Context
from hyenakit.layers.filters import Filter
from hyenakit.layers.mixer import Mixer
from hyenakit.layers.registry import Factory, build, register_layer
from hyenakit.ops.runtime.dispatch import BackendChoice


@register_layer
class LongConv(Mixer):
    """conv(x, k) + skip * x on each channel, with no projections. `filter(d_model)` makes k.

    `skip` is the filter's if it has one, and otherwise this layer's own.
    """

    def __init__(
        self,
        d_model: int,
        filter: Factory,
        *,
        backend: BackendChoice = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model)
        self.filter: Filter = build("filter", filter, d_model)
        if not isinstance(self.filter, Filter):
            raise TypeError(f"filter must make a Filter, but made a {type(self.filter).__name__}")
        self.causal, self.max_length = self.filter.causal, self.filter.max_length
        has_skip = getattr(self.filter, "skip", None) is not None
        self.skip = None if has_skip else nn.Parameter(torch.ones(d_model))
        self.to(device=device, dtype=dtype)
        set_backend(self, backend)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.skip is not None:
            nn.init.ones_(self.skip)

    def mix(self, x: Tensor, context: Context) -> Tensor:
        y = self.filter(x.mT, context=context).mT.contiguous()
        return y if self.skip is None else (y + self.skip * x).to(y.dtype)
