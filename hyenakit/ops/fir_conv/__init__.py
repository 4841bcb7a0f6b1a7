"""Convolution with a short filter, computed directly."""

from torch import Tensor

from hyenakit.ops.fir_conv import packed, reference, triton_backend
from hyenakit.ops.runtime.checks import check_optional
from hyenakit.ops.runtime.convolution import check_filter, prepare_signals
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.packing.buckets import in_buckets

__all__ = ["fir_conv"]


def fir_conv(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    history: Tensor | None = None,
    segments: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """post_gate * (conv(x, k) + skip * x + bias), where x = pre_gate * u.

    Args:
        u: (batch, channels, length), with any strides.
        k: (rows, taps). Tap 0 weighs the current position. Each row serves channels / rows
            consecutive channels.
        skip, bias: (channels,).
        pre_gate, post_gate: shaped like `u`.
        history: (batch, channels, taps - 1), the values of x before the input, oldest first.
            Zero if None.
        segments: integer (batch, length). Each run of equal values is a document that is convolved
            alone. -1 is padding, where the output is zero.
        backend: "auto", "triton", "reference" or a registered name.

    Returns:
        A tensor shaped like `u`, in its dtype or autocast's.
    """
    return _OP(
        backend,
        u,
        k,
        skip,
        bias=bias,
        pre_gate=pre_gate,
        post_gate=post_gate,
        history=history,
        segments=segments,
    )


def _prepare(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    bias: Tensor | None,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    history: Tensor | None,
    segments: Tensor | None,
) -> Arguments:
    u, common = prepare_signals(u, skip, pre_gate, post_gate, segments)
    batch, channels, _ = u.shape
    check_filter("k", k, u)
    check_optional("bias", bias, u, channels=channels)
    check_optional("history", history, u, batch=batch, channels=channels, positions=k.shape[1] - 1)
    return (u, k, skip), common | {"bias": bias, "history": history}


_OP = Op(
    fir_conv,
    _prepare,
    triton=Backend(packed.with_history(triton_backend.fir_conv), triton_backend.refuses),
    reference=Backend(packed.with_history(in_buckets(reference.fir_conv, packed.fir_conv))),
)
