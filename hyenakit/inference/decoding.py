"""Generating one token after another."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hyenakit.inference import chunks
from hyenakit.inference.sampling import Sampler
from hyenakit.layers.checks import check_counts
from hyenakit.layers.padding import real_first
from hyenakit.layers.planned import is_all_ours
from hyenakit.layers.state import State, overwrite

if TYPE_CHECKING:
    from hyenakit.models import Backbone, LanguageModel

_STEPS_WORTH_A_GRAPH = 8


def stream_tokens(
    model: "LanguageModel",
    ids: Tensor,
    max_new_tokens: int,
    *,
    mask: Tensor | None = None,
    sample: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[Tensor]:
    """The tokens that follow each row of `ids`, as (batch, 1) tensors, each once it is drawn.

    `sample` maps (batch, vocab_size) logits to (batch, 1) ids, as a `Sampler` does. The default
    draws from the softmax over the tokenizer's ids. The rest is as in `model.generate`.
    """
    model._check_causal("generate")
    mask = model._checked(ids, mask, needs_tokens_to="continue from")
    check_counts(max_new_tokens=max_new_tokens, minimum=0)
    sample = sample or Sampler(vocab_size=getattr(model.tokenizer, "vocab_size", None))
    return _continuation(model.backbone, model.head, ids, mask, max_new_tokens, sample)


@torch.no_grad()
def _continuation(
    backbone: "Backbone",
    head: nn.Module,
    ids: Tensor,
    mask: Tensor | None,
    count: int,
    sample: Callable[[Tensor], Tensor],
) -> Iterator[Tensor]:
    """The `count` tokens that follow each row of `ids`, as (batch, 1) tensors."""
    if mask is not None:  # With the padding on the left, the last columns are each row's last.
        ids, mask = (real_first(x.flip(1), mask.flip(1)).flip(1) for x in (ids, mask))
    limit, cached = backbone.max_length, 0
    if backbone.streams:
        cached = count if limit is None else min(count, limit - ids.shape[1] + 1)
    tokens = []
    for token in _from_state(backbone, head, ids, mask, cached, sample):
        tokens.append(token)
        yield token

    # What cannot be streamed is run again for each token, on as much of the text as fits.
    for _ in range(count - cached):
        text = torch.cat([ids, *tokens], 1)
        real = None if mask is None else F.pad(mask, (0, len(tokens)), value=True)
        window = slice(None if limit is None else -limit, None)
        x = chunks.whole(backbone, text[:, window], None if real is None else real[:, window])
        tokens.append(sample(head(x[:, -1])))
        yield tokens[-1]


def _from_state(
    backbone: "Backbone",
    head: nn.Module,
    ids: Tensor,
    mask: Tensor | None,
    count: int,
    sample: Callable[[Tensor], Tensor],
) -> Iterator[Tensor]:
    if count == 0:
        return
    empty = backbone.init_state(len(ids), ids.shape[1] + count - 1)
    prompt = chunks.advancing(backbone, ids, mask, empty, chunks.default_chunk(len(ids)))
    [(_, x, state)] = deque(prompt, maxlen=1)
    token = sample(head(x[:, -1]))
    yield token

    # A replay runs no Python, so it would skip a hook, and foreign code may wait for the host.
    graphs = ids.is_cuda and is_all_ours(backbone) and is_all_ours(head)
    eager_steps = 1 if graphs and count >= _STEPS_WORTH_A_GRAPH else count - 1
    for _ in range(eager_steps):  # The first compiles what the graph will run.
        x, state = backbone.advance(token, state)
        token = sample(head(x[:, 0]))
        yield token
    if eager_steps < count - 1:
        step = _captured(backbone, head, token, state)
        for _ in range(count - 1 - eager_steps):
            token = sample(step(token))
            yield token


def _captured(
    backbone: "Backbone", head: nn.Module, token: Tensor, state: State
) -> Callable[[Tensor], Tensor]:
    """A step from token to logits as a CUDA graph, which spares the host its many launches."""
    graph, slot = torch.cuda.CUDAGraph(), token.clone()
    with torch.cuda.device(token.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        x, new = backbone.advance(slot, state)
        overwrite(state, new)
        logits = head(x[:, 0])

    def replay(token: Tensor) -> Tensor:
        slot.copy_(token)
        graph.replay()
        return logits

    return replay
