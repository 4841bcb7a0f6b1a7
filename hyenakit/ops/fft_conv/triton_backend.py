"""The Triton backend of `fft_conv`, as PyTorch operators with their derivative."""

from typing import Any

import torch
from torch import Tensor

from hyenakit.ops.fft_conv.tunings import MAX_LENGTH, SIZES, SMALLEST, spectrum_sizes
from hyenakit.ops.runtime import triton_support
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.convolution import per_channel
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
from hyenakit.ops.runtime.packing.windows import document_operands


def refuses(u: Tensor, *_: Any, dropout_mask: Tensor | None = None, **__: Any) -> str | None:
    if u.shape[-1] > MAX_LENGTH:
        return "takes at most 4,194,304 positions"
    if dropout_mask is not None and dropout_mask.requires_grad:
        return "has no gradient for dropout_mask"
    return triton_support.refusal(u)


def fft_conv(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None = None,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    activation: str | None = None,
    dropout_mask: Tensor | None = None,
    k_future: Tensor | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    _, channels, length = u.shape
    k = per_channel(k[:, : min(k.shape[1], max(length, 1))], channels)
    if k_future is not None:
        k_future = per_channel(k_future[:, : max(length - 1, 0)], channels)
    if dropout_mask is not None:
        dropout_mask = dropout_mask.float()
    tensors = [with_unit_stride(x) for x in (u, pre_gate, post_gate, k, k_future, skip)]
    keep_conv = trained(*tensors) if activation is not None else trained(post_gate)
    packing = document_operands(segments, SMALLEST, SIZES)
    return _forward(*tensors, with_unit_stride(dropout_mask), *packing, activation, keep_conv)[0]


@operator("fft_conv")
def _forward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    k: Tensor,
    k_future: Tensor | None,
    skip: Tensor | None,
    dropout_mask: Tensor | None,
    segments: Tensor | None,
    table: Tensor | None,
    runs: Tensor | None,
    activation: str | None,
    keep_conv: bool,
) -> list[Tensor]:
    """y, then for the backward pass: the spectra, their scales, and the bare convolution."""
    from hyenakit.ops.device.documents import clear_padding
    from hyenakit.ops.fft_conv import passes
    from hyenakit.ops.fft_conv.batches import batches

    outputs = _empty_outputs(u, runs, activation, keep_conv)
    y, spectra, scales, conv = unpack(outputs, [True, True, True, keep_conv])
    rows = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "y": y}
    rows |= {"conv": conv, "dropout_mask": dropout_mask}
    filters = {"spectra": spectra, "scales": scales, "k": k, "k_future": k_future, "skip": skip}
    clear_padding(segments, rows)
    for batch, its_rows, its_filters in batches(rows, filters, table, runs):
        passes.forward(batch, its_rows, activation, **its_filters)
    return outputs


@_forward.register_fake
def _empty_outputs(u: Tensor, *args: Any) -> list[Tensor]:
    _, channels, length = u.shape
    (size, residues), (runs, _, keep_conv) = spectrum_sizes(length, card(u.device)), args[-3:]
    if runs is not None:  # Room for every smaller size too.
        size, residues = 2 * size, 2 * size // SMALLEST
    spectra = u.new_empty(channels, 2 * size, dtype=torch.float16)
    scales = u.new_empty(channels, residues, dtype=torch.float32)
    return pack([empty_signal(u), spectra, scales, empty_signal(u) if keep_conv else None])


@operator("fft_conv_backward")
def _backward(
    u: Tensor,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    grad_y: Tensor,
    wanted: list[bool],
    k: Tensor,
    k_future: Tensor | None,
    dropout_mask: Tensor | None,
    segments: Tensor | None,
    table: Tensor | None,
    runs: Tensor | None,
    spectra: Tensor,
    scales: Tensor,
    conv: Tensor | None,
    activation: str | None,
) -> list[Tensor]:
    """The gradients that are `wanted` of u, the gates, k and k_future."""
    from hyenakit.ops.device.documents import clear_padding
    from hyenakit.ops.fft_conv import passes
    from hyenakit.ops.fft_conv.batches import batches

    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    grad_k, grad_future = _empty_filter_grads(k, k_future, wanted)
    if u.numel() == 0 or runs is not None:
        for grad in pack([grad_k, grad_future]):
            grad.zero_()
    rows = io | {"conv": conv, "dropout_mask": dropout_mask}
    filters = {"spectra": spectra, "scales": scales, "grad_k": grad_k, "grad_future": grad_future}
    clear_padding(segments, rows)
    for batch, its_rows, its_filters in batches(rows, filters, table, runs):
        passes.backward(batch, its_rows, activation, **its_filters)
    return pack([*signal_grads(io), grad_k, grad_future])


@_backward.register_fake
def _empty_grads(u: Tensor, *args: Any) -> list[Tensor]:
    pre_gate, post_gate, grad_y, wanted, k, k_future, *_ = args
    io = backward_signals(u, pre_gate, post_gate, grad_y, wanted[:3])
    return pack([*signal_grads(io), *_empty_filter_grads(k, k_future, wanted)])


def _empty_filter_grads(k: Tensor, k_future: Any, wanted: list[bool]) -> list[Tensor | None]:
    filters = zip((k, k_future), wanted[3:], strict=True)
    return [x.new_empty(x.shape) if needed else None for x, needed in filters]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    u, pre_gate, post_gate, k, k_future, _, *others, ctx.activation, keep_conv = inputs
    kept = unpack(output[1:], [True, True, keep_conv])
    ctx.save_for_backward(u, pre_gate, post_gate, k, k_future, *others, *kept)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    u, pre_gate, post_gate, k, k_future, *kept = ctx.saved_tensors
    needs = ctx.needs_input_grad
    # The filter's gradients come as one: skip is part of tap 0, and the future is its other half.
    wanted = [*needs[:3], any(needs[3:6]), any(needs[3:6]) and k_future is not None]
    packed = _backward(u, pre_gate, post_gate, grads[0], wanted, k, k_future, *kept, ctx.activation)
    *input_grads, grad_k, grad_future = unpack(packed, wanted)
    # A copy, or the two `.grad`s could share memory and accumulate into each other.
    grad_skip = grad_k[:, 0].clone() if grad_k is not None and needs[5] else None
    return *input_grads, grad_k, grad_future, grad_skip, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
