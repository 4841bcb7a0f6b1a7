"""The Triton backend of `modal_conv`, as PyTorch operators with their derivative."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.modal_conv.remainder import over_the_rest
from hyenakit.ops.modal_conv.tunings import MAX_STATE, kept_size
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.convolution import CHUNK, per_channel
from hyenakit.ops.runtime.operators import (
    backward_signals,
    empty_signal,
    operator,
    pack,
    signal_grads,
    trained,
    unpack,
    with_unit_stride,
)
from hyenakit.ops.runtime.packing.windows import chunk_operands, chunks_of
from hyenakit.ops.runtime.precision import as_complex, as_reals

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
    segments: Tensor | None = None,
    stop: int | None = None,
) -> tuple[Tensor, Tensor]:
    _, channels, length = u.shape
    log_poles, residues = per_channel(log_poles, channels), per_channel(residues, channels)
    tensors = [with_unit_stride(x) for x in (u, pre_gate, post_gate)]
    tensors += [_as_reals(state), _as_reals(log_poles), _as_reals(residues), with_unit_stride(skip)]
    training = trained(*tensors)
    segments, table, count = chunk_operands(segments)
    y, last, *_ = _forward(*tensors, segments, table, count, stop, residues.is_complex(), training)
    if residues.is_complex():
        last = as_complex(last)
    if length == 0:
        return y, last if state is None else state
    stop = length if stop is None else stop
    if table is not None:
        window, start, end = table[:, :1].unbind(-1)
        rest = end - window.maximum(start)
    elif torch.compiler.is_compiling() or stop % CHUNK:  # One graph serves every length.
        end, rest = (u.new_full((1, 1), n, dtype=torch.int64) for n in (stop, stop % CHUNK))
    else:
        return y, last
    return y, over_the_rest(last, tensors[0], tensors[1], log_poles, end, rest)


def _as_reals(x: Tensor | None) -> Tensor | None:
    return None if x is None else as_reals(x.resolve_conj()).contiguous()


@operator("modal_conv")
def _forward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    state: Tensor | None,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    segments: Tensor | None,
    table: Tensor | None,
    count: Tensor | None,
    stop: int | None,
    is_complex: bool,
    training: bool,
) -> list[Tensor]:
    """y, the state after the last whole chunk, and in training those that enter each stretch."""
    from hyenakit.ops.device.documents import clear_padding
    from hyenakit.ops.modal_conv import kernels, passes

    outputs = _empty_outputs(u, pre_gate, post_gate, state, log_poles, count, stop, None, training)
    y, last, kept = unpack(outputs, [True, True, training])
    if u.numel() == 0:
        last.zero_()
    weights = passes.Filter(log_poles, residues, skip, is_complex)
    ends = kernels.States(state, last, stop)
    io = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "y": y}
    clear_padding(segments, io)
    passes.forward(weights, ends, kept, chunks_of(table, count), **io)
    return outputs


@_forward.register_fake
def _empty_outputs(u: Tensor, *args: Any) -> list[Tensor]:
    (batch, channels, length), reals = u.shape, args[3].shape[1]
    count, _, _, training = args[-4:]
    outputs = [empty_signal(u), u.new_empty(batch, channels, reals, dtype=torch.float32)]
    if training:
        size = kept_size(batch, length, reals, packed=count is not None)
        outputs.append(u.new_empty(channels, size, dtype=torch.float32))
    return outputs


@operator("modal_conv_backward")
def _backward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    grad_y: Tensor,
    wanted: list[bool],
    residues: Tensor,
    log_poles: Tensor,
    skip: Tensor | None,
    segments: Tensor | None,
    table: Tensor | None,
    count: Tensor | None,
    kept: Tensor,
    grad_last: Tensor | None,
    stop: int | None,
    is_complex: bool,
) -> list[Tensor]:
    """The gradients that are `wanted` of u, the gates and the state, then the filter's as one."""
    from hyenakit.ops.device.documents import clear_padding
    from hyenakit.ops.modal_conv import kernels, passes

    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    grad_state = residues.new_zeros(u.shape[0], *residues.shape) if wanted[3] else None
    ends = kernels.States(grad_state, None if grad_last is None else grad_last.contiguous(), stop)
    weights = passes.Filter(log_poles, residues, skip, is_complex)
    clear_padding(segments, io)
    grad_weights = passes.backward(weights, ends, kept, chunks_of(table, count), **io)
    return pack([*signal_grads(io), grad_state, grad_weights])


@_backward.register_fake
def _empty_grads(u: Tensor, *args: Any) -> list[Tensor]:
    pre_gate, post_gate, grad_y, wanted, residues, *_ = args
    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    grad_state = residues.new_empty(u.shape[0], *residues.shape) if wanted[3] else None
    return pack([*signal_grads(io), grad_state, residues.new_empty(3, *residues.shape)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    u, pre_gate, post_gate, _, log_poles, residues, skip, *packing = inputs[:-3]
    ctx.stop, ctx.is_complex, _ = inputs[-3:]
    ctx.save_for_backward(u, pre_gate, post_gate, residues, log_poles, skip, *packing, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    u, pre_gate, post_gate, *saved = ctx.saved_tensors
    grad_y = torch.zeros_like(u) if grads[0] is None else grads[0]
    wanted = list(ctx.needs_input_grad[:4])
    *packed, weights = _backward(
        u, pre_gate, post_gate, grad_y, wanted, *saved, grads[1], ctx.stop, ctx.is_complex
    )
    grad_skip = weights[2, :, 0] if ctx.needs_input_grad[6] else None
    return *unpack(packed, wanted), weights[0], weights[1], grad_skip, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
