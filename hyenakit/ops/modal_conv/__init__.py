"""Long convolution with a sum of exponentials, as state-space layers use."""

import torch
from torch import Tensor

from hyenakit.ops.modal_conv import packed, reference, triton_backend
from hyenakit.ops.runtime.checks import check_optional, check_tensor
from hyenakit.ops.runtime.convolution import check_filter, prepare_signals
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.packing.buckets import in_buckets
from hyenakit.ops.runtime.precision import working_dtype

__all__ = ["modal_conv"]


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """post_gate * (conv(x, k) + skip * x), where x = pre_gate * u.

    The filter k[c, t] = Re sum_n residues[c, n] * exp(log_poles[c, n] * t) is never built.

    Args:
        u: (batch, channels, length), with any strides.
        log_poles, residues: (rows, modes), real or complex. Each row serves channels / rows
            consecutive channels.
        skip: (channels,).
        pre_gate, post_gate: shaped like `u`.
        state: (batch, channels, modes), as returned for the positions before `u`. Zero if None.
        segments: integer (batch, length). Each run of equal values is a document that is convolved
            alone. -1 is padding, where the output is zero.
        backend: "auto", "triton", "reference" or a registered name.

    Returns:
        The output, shaped like `u`, in its dtype or autocast's; and the state after the last
        position, sum_t exp(log_poles * t) * x[-1 - t]. The state is float32, or complex64 if the
        modes are complex (twice as wide for float64 input), and carries gradients.
    """
    return _OP(
        backend,
        u,
        log_poles,
        residues,
        skip,
        pre_gate=pre_gate,
        post_gate=post_gate,
        state=state,
        segments=segments,
    )


def on_padded(stop: int, *args: Tensor, **options: Tensor | None) -> tuple[Tensor, Tensor]:
    """`modal_conv` on the kernels, with the state after only `stop` positions.

    Only finite padding follows them, and none that starts a chunk of its own.
    """
    return _OP("triton", *args, **options, stop=stop)


def _prepare(
    u: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    skip: Tensor | None,
    *,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    state: Tensor | None,
    segments: Tensor | None = None,
    stop: int | None = None,
) -> Arguments:
    u, common = prepare_signals(u, skip, pre_gate, post_gate, segments)
    batch, channels, _ = u.shape
    either = "floating-point or complex"
    check_filter("log_poles", log_poles, u, "modes", either)
    rows, modes = log_poles.shape
    check_tensor("residues", residues, u, kind=either, rows=rows, modes=modes)
    dtype, kind = working_dtype(u), "floating-point"
    if log_poles.is_complex() or residues.is_complex():
        dtype, kind = torch.promote_types(dtype, torch.complex64), either
    check_optional("state", state, u, kind=kind, batch=batch, channels=channels, modes=modes)
    # Float64 poles stay so: an error in a pole's phase grows with every position.
    log_poles = log_poles.to(torch.promote_types(log_poles.dtype, dtype))
    state = None if state is None else state.to(dtype)
    return (u, log_poles, residues.to(dtype), skip), common | {"state": state, "stop": stop}


_OP = Op(
    modal_conv,
    _prepare,
    triton=Backend(packed.with_state(triton_backend.modal_conv), triton_backend.refuses),
    reference=Backend(packed.with_state(in_buckets(reference.modal_conv, packed.modal_conv))),
)
