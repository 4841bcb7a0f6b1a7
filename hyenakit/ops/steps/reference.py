"""The specification of `fir_step` and `modal_step`, in PyTorch for any device."""

import torch
from torch import Tensor

from hyenakit.ops.modal_conv.reference import Poles
from hyenakit.ops.runtime.convolution import gated, per_channel, plus_skip
from hyenakit.ops.runtime.precision import as_complex, as_reals


def fir_step(
    u: Tensor,
    history: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x = gated(u, pre_gate)
    window = torch.cat([history, x], 2)
    y = plus_skip((window * per_channel(k.flip(1), x.shape[1])).sum(2, keepdim=True), x, skip)
    y = y if bias is None else y + bias[:, None]
    return gated(y, post_gate).to(dtype), _moved(history, window[..., 1:], counts)


def modal_step(
    u: Tensor,
    state: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    *,
    dtype: torch.dtype,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, channels = gated(u, pre_gate), u.shape[1]
    poles = per_channel(Poles(log_poles, residues).power(1), channels)
    new = poles * (as_complex(state) if residues.is_complex() else state) + x
    y = plus_skip((per_channel(residues, channels) * new).real.sum(2, keepdim=True), x, skip)
    return gated(y, post_gate).to(dtype), _moved(state, as_reals(new), counts)


def _moved(old: Tensor, new: Tensor, counts: Tensor | None) -> Tensor:
    return new.contiguous() if counts is None else new.where(counts[:, None, None] != 0, old)
