"""Next-token prediction."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from hyenakit.layers import SwiGLU
from hyenakit.models import saving
from hyenakit.models.backbone import Backbone, Factory, check_ids
from hyenakit.models.tokenizer import ByteTokenizer


class LanguageModel(nn.Module):
    """A backbone and a linear head that scores the next token.

    `mixers` maps names to factories, such as `partial(Attention, heads=4)`. `pattern` lists the
    name of each block's mixer, and repeats over `depth`. A vocabulary of 256 is taken to be bytes;
    with any other, `tokenizer` is None.
    """

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        depth: int,
        *,
        mixers: Mapping[str, Factory],
        pattern: Sequence[str],
        ffn: Factory = SwiGLU,
    ) -> None:
        super().__init__()
        self.backbone = Backbone(
            vocab_size, d_model, depth, mixers=mixers, pattern=pattern, ffn=ffn
        )
        self.head = nn.Linear(d_model, vocab_size, bias=False)
        self.tokenizer = ByteTokenizer() if vocab_size == ByteTokenizer.vocab_size else None

    def forward(self, ids: Tensor) -> Tensor:
        """(batch, length) token ids to (batch, length, vocab_size) logits."""
        return self.head(self.backbone(ids))

    @torch.no_grad()
    def generate(self, ids: Tensor, max_new_tokens: int, *, temperature: float = 1.0) -> Tensor:
        """Continue each row of `ids`; the result includes the prompt. Temperature 0 is greedy.

        The prompt must fit in `backbone.max_length`. Once the text outgrows that, each token is
        predicted from the `max_length` tokens before it.
        """
        check_ids(ids)
        limit = self.backbone.max_length
        if ids.shape[1] == 0:
            raise ValueError("ids must hold at least one token to continue from")
        if limit is not None and ids.shape[1] > limit:
            raise ValueError(f"the prompt has {ids.shape[1]} tokens, past max_length={limit}")
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, got {max_new_tokens}")
        if not temperature >= 0:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        for _ in range(max_new_tokens):
            logits = self(ids if limit is None else ids[:, -limit:])[:, -1]
            ids = torch.cat([ids, _sample(logits, temperature).to(ids.dtype)], dim=1)
        return ids

    def save(self, folder: str | PathLike[str]) -> None:
        """Write config.json and model.safetensors, for `hyenakit.load`."""
        config = saving.describe("LanguageModel", self.backbone, self.tokenizer)
        saving.write(Path(folder).expanduser(), config, self)


def _sample(logits: Tensor, temperature: float) -> Tensor:
    """(batch, vocab_size) logits to (batch, 1) ids."""
    if temperature == 0:
        return logits.argmax(dim=-1, keepdim=True)
    return torch.multinomial((logits.float() / temperature).softmax(dim=-1), 1)
