"""The maths of attention, in float64. It shares no code with hyenakit."""

import itertools
import math

import torch

from tests.support import DEVICE


def visibility(queries, keys, causal, window, segments, end):
    """Which keys each query of one sample sees."""
    if segments is not None:
        runs = enumerate(itertools.groupby(segments.tolist()))
        spans = [(n, value) for n, (value, run) in runs for _ in run]
        run_of = torch.tensor([n for n, _ in spans])
    seen = torch.zeros(queries, keys, dtype=torch.bool)
    for row, at in zip(seen, range(end - queries, end), strict=True):
        row[:end] = True
        if causal:
            row[max(at + 1, 0) :] = False
        if window is not None:
            row &= (torch.arange(keys) - at).abs() < window
        if segments is not None:
            row &= run_of == spans[at][0] if at >= 0 and spans[at][1] != -1 else False
    return seen.to(DEVICE)


def weights(
    q, k, *, causal=False, window=None, bias=None, segments=None, key_lengths=None, scale=None
):
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    k = k.double().repeat_interleave(heads // k.shape[2], dim=2)
    scores = q.double().transpose(1, 2) @ k.permute(0, 2, 3, 1) * (scale or 1 / math.sqrt(dim))
    ends = [keys] * batch if key_lengths is None else key_lengths.tolist()
    rows = [None] * batch if segments is None else segments
    samples = zip(rows, ends, strict=True)
    seen = torch.stack([visibility(queries, keys, causal, window, *s) for s in samples])[:, None]
    if bias is not None and bias.dtype == torch.bool:
        seen = seen & bias
    elif bias is not None:
        seen = seen & (bias > torch.finfo(bias.dtype).min)
        scores = scores + bias.double()
    scores = torch.where(seen, scores, -1e300)
    numerators = (scores - scores.detach().amax(-1, keepdim=True)).exp() * seen
    return numerators / numerators.sum(-1, keepdim=True).clamp(min=1e-100)


def mix(p, v):
    v = v.double().repeat_interleave(p.shape[1] // v.shape[2], dim=2)
    return (p @ v.transpose(1, 2)).transpose(1, 2)


def exact(q, k, v, **options):
    return mix(weights(q, k, **options), v)
