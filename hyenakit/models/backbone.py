"""A stack that starts from token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyenakit.layers import SwiGLU
from hyenakit.layers.registry import Factory
from hyenakit.layers.state import State
from hyenakit.models.config import check_size, takes_config
from hyenakit.models.stack import Stack


class Backbone(Stack):
    """An embedding of `vocab_size` ids, and then a `Stack`, whose arguments these are."""

    @takes_config
    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        depth: int,
        *,
        mixers: Mapping[str, Factory],
        pattern: Sequence[str],
        ffn: Factory | Sequence[Factory] = SwiGLU,
        **config: Any,
    ) -> None:
        check_size("vocab_size", vocab_size)
        self.vocab_size = vocab_size
        super().__init__(d_model, depth, mixers=mixers, pattern=pattern, ffn=ffn, **config)

    def forward(  # type: ignore[override]
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """(batch, length) token ids to (batch, length, d_model) features, as in `Stack`."""
        return super().forward(ids, mask=mask, segments=segments, **options)

    def advance(
        self, ids: Tensor, state: State, *, mask: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, State]:
        """The features of any number of new tokens, and the state after them, as in `Stack`."""
        return self._advance(ids, state, mask=mask, layer=layer)

    def _add_embedding(self) -> None:
        self.embedding = nn.Embedding(self.vocab_size, self.d_model)

    def _check_input(self, x: Tensor) -> None:
        check_ids(x)

    def _embedded(self, x: Tensor, padding: Tensor | None) -> Tensor:
        return self.embedding(x if padding is None else x.masked_fill(padding, 0))


def check_ids(ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids must be a (batch, length) tensor, got a {type(ids).__name__}")
    if ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            "ids must be a (batch, length) tensor of int64 or int32, "
            f"got {ids.dtype} of shape {tuple(ids.shape)}"
        )
