"""Softmax attention as a mixer."""

import torch
from torch import Tensor, nn

from hyenakit import ops
from hyenakit.layers.base import Device, Layer, Placement, set_backend
from hyenakit.layers.checks import check_counts, check_divides, check_flags, check_number
from hyenakit.layers.rotary import rotate
from hyenakit.ops.dispatch import BackendChoice


class Attention(Layer):
    """Multi-head attention, with rotary positions unless `rotary=False`.

    Runs of consecutive query heads share each of the `kv_heads` (default: `heads`). With `window`,
    a position sees only those less than that far away. `bias` gives both projections biases.
    """

    _settings = ("heads", "kv_heads", "causal", "window", "rotary", "rotary_base", "bias")

    def __init__(
        self,
        d_model: int,
        *,
        heads: int,
        kv_heads: int | None = None,
        causal: bool = True,
        window: int | None = None,
        rotary: bool = True,
        rotary_base: float = 10_000.0,
        bias: bool = False,
        backend: BackendChoice = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(d_model)
        kv_heads = heads if kv_heads is None else kv_heads
        check_divides("heads", heads, "d_model", d_model)
        check_divides("kv_heads", kv_heads, "heads", heads)
        check_flags(causal=causal, rotary=rotary, bias=bias)
        check_number("rotary_base", rotary_base, minimum=1)
        if window is not None:
            check_counts(window=window)
        head_dim = d_model // heads
        if rotary and head_dim % 2:
            raise ValueError(f"rotary needs d_model / heads to be even, got {d_model} / {heads}")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.causal, self.window, self.bias = causal, window, bias
        self.rotary, self.rotary_base = rotary, rotary_base
        placement = Placement(device=device, dtype=dtype)
        self.in_proj = nn.Linear(d_model, (heads + 2 * kv_heads) * head_dim, bias, **placement)
        self.out_proj = nn.Linear(d_model, d_model, bias, **placement)
        set_backend(self, backend)

    def forward(self, x: Tensor) -> Tensor:
        """Mix (batch, length, d_model) along its length."""
        self._check_sequence(x)
        qkv = self.in_proj(x).unflatten(-1, (-1, self.head_dim))
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        if self.rotary:
            q, k = rotate(q, k, self.rotary_base)
        y = ops.attention(
            q, k, v, causal=self.causal, window=self.window, backend=self.backends["attention"]
        )
        return self.out_proj(y.flatten(2))
