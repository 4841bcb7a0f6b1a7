"""What every model has: a backbone, a head, a tokenizer, embeddings and a saved form."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hyenakit.inference import chunks
from hyenakit.layers.base import reset_submodules
from hyenakit.layers.padding import as_mask
from hyenakit.models.backbone import Backbone, check_ids
from hyenakit.models.io import saving
from hyenakit.models.tokenizer import ByteTokenizer, Tokenizer


class Model(nn.Module):
    """A backbone and a linear head. Subclasses write `forward`, `_head_settings` and `_built`."""

    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        is_bytes = backbone.vocab_size == ByteTokenizer.vocab_size
        self.tokenizer: Tokenizer | None = ByteTokenizer() if is_bytes else None

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer afresh, as is needed after `to_empty`."""
        reset_submodules(self)

    @torch.no_grad()
    def embed(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        chunk: int | None = None,
        pool: str | None = None,
        layer: int | None = None,
    ) -> Tensor:
        """The backbone's features: (batch, length, d_model), and zero at padding.

        With a `pool` of "mean", "last" or "max", one float32 vector for each row's real tokens.
        With `layer`, the residual stream after that block, counted from 0 or back from -1.
        """
        mask = self._checked(ids, mask, needs_tokens_to=None if pool is None else "pool")
        results = []
        for rows in chunks.row_groups(ids):
            real = None if mask is None else mask[rows]
            pieces = chunks.features(self.backbone, ids[rows], real, chunk, layer)
            if pool is None:
                results.append(torch.cat([x for _, x in pieces], dim=1))
            else:
                results.append(chunks.pooled(pieces, real, pool))
        return results[0] if len(results) == 1 else torch.cat(results)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write config.json, model.safetensors and any tokenizer.json, for `hyenakit.load`."""
        saving.save(self, Path(folder).expanduser())

    def _head_settings(self) -> dict[str, Any]:
        """The model's kind and the keywords of `_built` that are not a backbone's."""
        raise NotImplementedError

    @staticmethod
    def _built(**keywords: Any) -> "Model":
        """A model of this kind from what config.json holds."""
        raise NotImplementedError

    def _checked(
        self, ids: Tensor, mask: Tensor | None, needs_tokens_to: str | None = None
    ) -> Tensor | None:
        """Check an input, and return its mask as booleans."""
        check_ids(ids)
        limit = self.backbone.max_length
        if limit is not None and ids.shape[1] > limit:
            raise ValueError(f"ids has {ids.shape[1]} tokens, past max_length={limit}")
        mask = None if mask is None else as_mask(mask, ids)
        if needs_tokens_to and (ids.shape[1] == 0 or (mask is not None and not mask.any(1).all())):
            raise ValueError(f"each row of ids must hold at least one token to {needs_tokens_to}")
        return mask
