"""Any causal mixer, both ways."""

import torch
from torch import Tensor, nn

from hyenakit.layers.base import Device, set_backend
from hyenakit.layers.causality import claims_causal, length_limit
from hyenakit.layers.mixer import Mixer
from hyenakit.layers.planned import planned
from hyenakit.layers.registry import Factory, build, register_layer
from hyenakit.ops.runtime.dispatch import AUTO, BackendChoice


@register_layer
class Bidirectional(Mixer):
    """mixer(x) + flip(reverse(flip(x))), where `mixer(d_model)` makes both. It does not stream."""

    causal = False

    def __init__(
        self,
        d_model: int,
        mixer: Factory,
        *,
        backend: BackendChoice = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model)
        self.mixer: nn.Module = build("mixer", mixer, d_model)
        if not claims_causal(self.mixer):
            raise ValueError(f"mixer must be causal, but {type(self.mixer).__name__} is not")
        self.reverse: nn.Module = build("mixer", mixer, d_model)
        self.max_length = length_limit([self.mixer])
        self.to(device=device, dtype=dtype)
        if backend != AUTO:  # Otherwise each keeps the backend that its factory chose.
            set_backend(self, backend)

    @planned
    def forward(self, x: Tensor, **options: Tensor | None) -> Tensor:  # type: ignore[override]
        """Mix (batch, length, d_model). Any `mask` or `segments` goes to both mixers."""
        given = {name: value for name, value in options.items() if value is not None}
        y = self.mixer(x, **given)
        flipped = {name: value.flip(1) for name, value in given.items()}
        return y + self.reverse(x.flip(1), **flipped).flip(1)
