"""Generating one token after another."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit.inference import chunks, graphs
from hyenakit.inference.sampling import Sample, Sampler, in_bulk
from hyenakit.layers.checks import check_counts
from hyenakit.layers.padding import real_first
from hyenakit.layers.planned import is_all_ours
from hyenakit.layers.schedule import scheduled
from hyenakit.layers.state import State, is_foreign

if TYPE_CHECKING:
    from hyenakit.models import LanguageModel

TOKENS_BETWEEN_WAITS = 32
_STEPS_WORTH_A_GRAPH = 8
_ROOM_STEP = 256  # A state's room is a multiple of this, so that one graph serves many prompts.


def stream_tokens(
    model: "LanguageModel",
    ids: Tensor,
    max_new_tokens: int,
    *,
    mask: Tensor | None = None,
    sample: Sample | None = None,
    samples: int = 1,
) -> Iterator[Tensor]:
    """The tokens that follow each row of `ids`, as (batch * samples, 1) tensors, one at a time.

    `sample` maps (rows, vocab_size) logits to (rows, 1) ids, as a `Sampler` does. The default
    draws from the softmax over the tokenizer's ids. On a GPU a `Sampler` runs up to 32 tokens
    ahead of the caller, and any other function none. The rest is as in `model.generate`.
    """
    sample = sample or Sampler(vocab_size=getattr(model.tokenizer, "vocab_size", None))
    if isinstance(sample, Sampler):
        runs = token_runs(model, ids, max_new_tokens, mask, sample, samples, TOKENS_BETWEEN_WAITS)
    else:  # It may keep the logits, which a graph overwrites.
        runs = token_runs(model, ids, max_new_tokens, mask, lambda x: sample(x.clone()), samples, 1)
    return (token for run in runs for token in run.split(1, dim=1))


def token_runs(
    model: "LanguageModel",
    ids: Tensor,
    count: int,
    mask: Tensor | None,
    sample: Sample,
    samples: int,
    longest: int,
) -> Iterator[Tensor]:
    """Those tokens as (rows, n) runs. The host waits for a GPU once in each."""
    model._check_causal("generate")
    mask = model._checked(ids, mask, needs_tokens_to="continue from")
    check_counts(max_new_tokens=count, minimum=0)
    check_counts(samples=samples)
    # A replay runs no Python, so it would skip a hook, and foreign code may wait for the host.
    graphed = ids.is_cuda and is_all_ours(model.backbone) and is_all_ours(model.head)
    sample = in_bulk(sample) if ids.is_cuda else sample
    tokens = _continuation(model, ids, mask, count, sample, samples, graphed)
    return _checked(tokens, longest if graphed else 1)


def _checked(tokens: Iterator[Tensor], length: int) -> Iterator[Tensor]:
    while columns := list(islice(tokens, length)):
        if ((run := torch.cat(columns, 1)) < 0).any():
            raise FloatingPointError("the model's logits are not finite, so no token can be drawn")
        yield run


@torch.no_grad()
def _continuation(
    model: "LanguageModel",
    ids: Tensor,
    mask: Tensor | None,
    count: int,
    sample: Sample,
    samples: int,
    graphed: bool,
) -> Iterator[Tensor]:
    """The `count` tokens that follow each row of `ids`. After a -1, they mean nothing."""
    if mask is not None:  # With the padding on the left, the last columns are each row's last.
        ids, mask = (real_first(x.flip(1), mask.flip(1)).flip(1) for x in (ids, mask))
    backbone, limit, cached = model.backbone, model.backbone.max_length, 0
    if backbone.streams:
        cached = count if limit is None else min(count, limit - ids.shape[1] + 1)
    rows, tokens = torch.arange(len(ids), device=ids.device).repeat_interleave(samples), []
    if cached:
        replayed = graphed and cached >= _STEPS_WORTH_A_GRAPH
        room = ids.shape[1] + cached - 1
        if replayed:
            room += -room % _ROOM_STEP
        room = room if limit is None else min(room, limit)
        for token in _from_state(
            model, *_read(model, ids, mask, rows, room, graphed), cached, sample, replayed
        ):
            if cached < count:
                tokens.append(token)
            yield token

    # What cannot be streamed is run again for each token, on as much of the text as fits.
    for _ in range(count - cached):
        text = torch.cat([ids[rows], *tokens], 1).clamp(min=0)
        real = None if mask is None else F.pad(mask[rows], (0, len(tokens)), value=True)
        window = slice(None if limit is None else -limit, None)
        x = chunks.whole(backbone, text[:, window], None if real is None else real[:, window])
        tokens.append(sample(model.head(x[:, -1])))
        yield tokens[-1]


def _read(
    model: "LanguageModel", ids: Tensor, mask: Tensor | None, rows: Tensor, room: int, ours: bool
) -> tuple[Tensor, State]:
    """The logits and the state after these `rows` of the prompts, each read once if it can be."""
    backbone, forks = model.backbone, len(rows) > len(ids)
    if forks and is_foreign(backbone.init_state(1, 1)):
        ids, mask, forks = ids[rows], None if mask is None else mask[rows], False
    state = backbone.init_state(len(ids), room)
    prompt = chunks.advancing(backbone, ids, mask, state, chunks.default_chunk(len(ids)))
    # On a schedule each block is one plan, which copies its part of the state.
    with scheduled(True) if ours and chunks.size_of(state) <= chunks.STATE_BYTES else nullcontext():
        [(_, x, state)] = deque(prompt, maxlen=1)
    logits = model.head(x[:, -1])
    return (logits[rows], state.select(rows)) if forks else (logits, state)


def _from_state(
    model: "LanguageModel", logits: Tensor, state: State, count: int, sample: Sample, graphed: bool
) -> Iterator[Tensor]:
    def advance(token: Tensor, state: State) -> tuple[Tensor, State]:
        x, state = model.backbone.advance(token, state)
        return model.head(x[:, 0]), state

    yield (token := sample(logits))
    if not graphed:
        for _ in range(count - 1):
            logits, state = advance(token.clamp(min=0), state)
            yield (token := sample(logits))
        return
    with graphs.lent(model, state) as steps:
        del state
        for _ in range(count - 1):
            yield (token := sample(steps.step(advance, token)))
