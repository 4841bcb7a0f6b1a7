"""Streaming a filter that gives only its taps, and so needs every input that it has had.

A chunk convolves them all again. Single positions go in epochs (FutureFill, arXiv 2410.03766): one
convolution gives the past's effect on the next K outputs, and a step adds a direct sum over the
inputs since. That is exact, and with K near sqrt(L log L) the two cost about the same.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hyenakit.layers.streaming import read_runs
from hyenakit.ops.runtime.precision import autocast_disabled, output_dtype, working_dtype

Convolution = Callable[[Tensor], partial[Tensor]]
"""Gives `fft_conv` with its `k` and `skip`, for inputs as long as its argument."""

_STEPS_PER_ROOT = 2  # A transform costs more for each number than a direct sum does.


class History(NamedTuple):
    """One convolution's part of a state."""

    seen: Tensor  # (batch,)
    inputs: Tensor  # (batch, channels, max_length). Past `seen` they may hold anything.
    epoch_end: Tensor  # (batch,): the position before which the next two hold.
    future: Tensor  # (batch, channels, K): the effect of all before the epoch on its outputs.
    taps: Tensor  # (batch, channels, K): the first K, `skip` included, from the last to the first.

    @classmethod
    def empty(cls, batch: int, like: Tensor, size: int) -> "History":
        """`like` has a number for each channel."""
        steps = min(size, math.ceil(_STEPS_PER_ROOT * math.sqrt(size * size.bit_length())))
        counts = partial(like.new_zeros, batch, dtype=torch.int64)
        epoch = partial(like.new_zeros, batch, len(like), steps, dtype=working_dtype(like))
        inputs = like.new_zeros(batch, len(like), size, dtype=output_dtype(like))
        return cls(counts(), inputs, counts(), epoch(), epoch())

    def within_an_epoch(self, convolution: Convolution, dtype: torch.dtype) -> "History":
        """Itself, or a new epoch for every row if that of any has ended."""
        if (self.seen < self.epoch_end).all():
            return self
        steps = self.future.shape[2]
        past = self.inputs[..., : int(self.seen.max()) + steps].to(dtype)
        past = past.where(torch.arange(past.shape[2]) < self.seen[:, None, None], 0)
        convolve = convolution(past)
        future = read_runs(F.pad(convolve(past), (0, steps)), 2, self.seen, steps)
        taps, skip = convolve.keywords["k"][:, :steps].flip(1), convolve.keywords["skip"]
        taps = taps.to(self.taps).repeat(len(past), 1, 1)
        if skip is not None:
            taps[..., -1] += skip
        return self._replace(epoch_end=self.seen + steps, future=future.to(taps), taps=taps)

    def output(self) -> Tensor:
        """(batch, channels) at position `seen`, which must be written and within the epoch."""
        steps, rows = self.future.shape[2], []
        with autocast_disabled(self.inputs.device):
            for seen, inputs, end, future, taps in zip(*self, strict=True):
                now, since = int(seen), int(seen - end) + steps
                recent = inputs[:, now - since : now + 1].to(taps.dtype)
                rows.append(future[:, since] + torch.linalg.vecdot(recent, taps[:, -since - 1 :]))
        return torch.stack(rows)
