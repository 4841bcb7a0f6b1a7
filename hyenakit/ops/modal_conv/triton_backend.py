"""The Triton backend of `modal_conv`, as PyTorch operators with their derivative."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops import triton_support
from hyenakit.ops.convolution import CHUNK, gated, per_channel
from hyenakit.ops.launch import card
from hyenakit.ops.modal_conv import reference
from hyenakit.ops.modal_conv.plans import MAX_STATE, kept_size
from hyenakit.ops.operators import (
    backward_signals,
    empty_signal,
    pack,
    signal_grads,
    trained,
    unpack,
    with_unit_stride,
)

_SHARED_MEMORY_FOR_MAX_STATE = 128 * 1024


def refuses(u: Tensor, log_poles: Tensor, *_: Any, **__: Any) -> str | None:
    reals = log_poles.shape[1] * (2 if log_poles.is_complex() else 1)
    if reals > MAX_STATE:
        return "takes at most 128 real or 64 complex modes"
    if reason := triton_support.refusal(u):
        return reason
    if reals > MAX_STATE // 2 and card(u.device).shared_memory < _SHARED_MEMORY_FOR_MAX_STATE:
        return "takes at most 64 real or 32 complex modes on a GPU with this little shared memory"
    return None


def modal_conv(
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _, channels, length = u.shape
    log_poles, residues = per_channel(log_poles, channels), per_channel(residues, channels)
    tensors = [with_unit_stride(x) for x in (u, pre_gate, post_gate)]
    tensors += [_as_reals(state), _as_reals(log_poles), _as_reals(residues), with_unit_stride(skip)]
    training = trained(*tensors)
    y, last, *_ = _forward(*tensors, residues.is_complex(), training)
    if residues.is_complex():
        last = torch.view_as_complex(last.unflatten(-1, (-1, 2)))
    if length == 0:
        return y, last if state is None else state
    if length % CHUNK:
        last = _over_the_rest(last, u, pre_gate, reference.Poles(log_poles, residues))
    return y, last


def _over_the_rest(
    state: Tensor, u: Tensor, pre_gate: Tensor | None, poles: reference.Poles
) -> Tensor:
    """Move the kernel's state from the last whole chunk to the end of u.

    Every tensor here has a whole chunk's size, so one compiled graph serves any remainder.
    """
    length = u.shape[-1]
    rest, lags = length % CHUNK, torch.arange(CHUNK - 1, -1, -1, device=u.device)
    positions = (length - 1 - lags).clamp(min=0)
    x = gated(u[..., positions], None if pre_gate is None else pre_gate[..., positions])
    added = reference.absorb(x.masked_fill(lags >= rest, 0)[:, :, None], poles.powers())
    return state * poles.power(rest) + added[:, :, 0]


def _as_reals(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    return (torch.view_as_real(x.resolve_conj()).flatten(-2) if x.is_complex() else x).contiguous()


@torch.library.custom_op("hyenakit::modal_conv", mutates_args=())
def _forward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    state: Tensor | None,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    is_complex: bool,
    training: bool,
) -> list[Tensor]:
    """y, the state after the last whole chunk, and in training those that enter each stretch."""
    from hyenakit.ops.modal_conv import kernels, passes

    outputs = _empty_outputs(u, pre_gate, post_gate, state, log_poles, training)
    y, last, kept = unpack(outputs, [True, True, training])
    if u.numel() == 0:
        last.zero_()
    weights = passes.Filter(log_poles, residues, skip, is_complex)
    ends = kernels.States(state, last)
    passes.forward(weights, ends, kept, u=u, pre_gate=pre_gate, post_gate=post_gate, y=y)
    return outputs


@_forward.register_fake
def _empty_outputs(u: Tensor, *args: Any) -> list[Tensor]:
    (batch, channels, length), reals, training = u.shape, args[3].shape[1], args[-1]
    outputs = [empty_signal(u), u.new_empty(batch, channels, reals, dtype=torch.float32)]
    if training:
        outputs.append(u.new_empty(channels, kept_size(batch, length, reals), dtype=torch.float32))
    return outputs


@torch.library.custom_op("hyenakit::modal_conv_backward", mutates_args=())
def _backward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    grad_y: Tensor,
    wanted: list[bool],
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None,
    kept: Tensor,
    grad_last: Tensor | None,
    is_complex: bool,
) -> list[Tensor]:
    """The gradients that are `wanted` of u, the gates and the state, then the filter's as one."""
    from hyenakit.ops.modal_conv import kernels, passes

    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    grad_state = residues.new_zeros(u.shape[0], *residues.shape) if wanted[3] else None
    ends = kernels.States(grad_state, None if grad_last is None else grad_last.contiguous())
    weights = passes.Filter(log_poles, residues, skip, is_complex)
    return pack([*signal_grads(io), grad_state, passes.backward(weights, ends, kept, **io)])


@_backward.register_fake
def _empty_grads(u: Tensor, *args: Any) -> list[Tensor]:
    pre_gate, post_gate, grad_y, wanted, residues, *_ = args
    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    grad_state = residues.new_empty(u.shape[0], *residues.shape) if wanted[3] else None
    return pack([*signal_grads(io), grad_state, residues.new_empty(3, *residues.shape)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    u, pre_gate, post_gate, _, log_poles, residues, skip, ctx.is_complex, _ = inputs
    ctx.save_for_backward(u, pre_gate, post_gate, residues, log_poles, skip, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    u, pre_gate, post_gate, *saved = ctx.saved_tensors
    grad_y = torch.zeros_like(u) if grads[0] is None else grads[0]
    wanted = list(ctx.needs_input_grad[:4])
    *packed, weights = _backward(
        u, pre_gate, post_gate, grad_y, wanted, *saved, grads[1], ctx.is_complex
    )
    grad_skip = weights[2, :, 0] if ctx.needs_input_grad[6] else None
    return *unpack(packed, wanted), weights[0], weights[1], grad_skip, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
