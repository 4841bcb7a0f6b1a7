"""Streaming a filter that gives only its taps, and so needs every input that it has had.

A chunk convolves them all again. Single positions go in epochs (FutureFill, arXiv 2410.03766): one
convolution gives the past's effect on the next K outputs, and a step adds a direct sum over the
inputs since. That is exact, and with K near sqrt(L log L) the two cost about the same.

A graph cannot look whether an epoch has ended. So it convolves everything, like a chunk, unless
whoever replays it has a `scheduled` graph for each case.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import MappingKey, tree_leaves_with_path

from hyenakit.layers.padding import is_readable
from hyenakit.layers.schedule import is_scheduled, starts_an_epoch
from hyenakit.layers.state import State
from hyenakit.layers.streaming import read_runs
from hyenakit.ops.runtime.precision import output_dtype, working_dtype
from hyenakit.ops.steps.operands import Epoch

Convolution = Callable[[Tensor], partial[Tensor]]
"""Gives `fft_conv` with its `k` and `skip`, for inputs as long as its argument."""

_STEPS_PER_ROOT = 2  # A transform costs more for each number than a direct sum does.


def epochs_serve(x: Tensor) -> bool:
    return len(x) > 0 and (is_scheduled() or is_readable(x))


def epoch_length(state: State) -> int | None:
    """How often a scheduled step must start one, or None if the state has no epochs."""
    named = ((cast(MappingKey, path[-1]).key, x) for path, x in tree_leaves_with_path(state))
    futures = (x for name, x in named if str(name).rpartition(".")[2] == "future0")  # Of stage 0.
    return min((x.shape[2] for x in futures), default=None)


def empty_history(batch: int, like: Tensor, size: int) -> Epoch:
    """`like` has a number for each channel."""
    steps = min(size, math.ceil(_STEPS_PER_ROOT * math.sqrt(size * size.bit_length())))
    counts = partial(like.new_zeros, batch, dtype=torch.int64)
    epoch = partial(like.new_zeros, batch, len(like), steps, dtype=working_dtype(like))
    inputs = like.new_zeros(batch, len(like), size, dtype=output_dtype(like))
    return Epoch(inputs, counts(), counts(), epoch(), epoch())


def filled(past: Epoch, more: int) -> Tensor:
    """The inputs, up to `more` past the last. On a GPU all of them, so that one shape serves."""
    on_the_host = past.seen.is_cpu and is_readable(past.seen) and len(past.seen) > 0
    if is_scheduled() or not on_the_host:
        return past.inputs
    return past.inputs[..., : int(past.seen.max()) + more]


def within_an_epoch(past: Epoch, convolution: Convolution, dtype: torch.dtype) -> Epoch:
    """`past`, or a new epoch for every row if that of any has ended."""
    if not (starts_an_epoch() if is_scheduled() else (past.seen >= past.epoch_end).any()):
        return past
    steps = past.future.shape[2]
    inputs = filled(past, steps).to(dtype)
    positions = torch.arange(inputs.shape[2], device=inputs.device)
    inputs = inputs.where(positions < past.seen[:, None, None], 0)
    convolve = convolution(inputs)
    future = read_runs(F.pad(convolve(inputs), (0, steps)), 2, past.seen, steps)
    taps, skip = convolve.keywords["k"][:, :steps].flip(1), convolve.keywords["skip"]
    taps = taps.to(past.taps).repeat(len(inputs), 1, 1)
    if skip is not None:
        taps[..., -1] += skip
    return past._replace(epoch_end=past.seen + steps, future=future.to(taps), taps=taps)
