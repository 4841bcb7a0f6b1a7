"""Long convolution with an explicit filter."""

from torch import Tensor

from hyenakit.ops.fft_conv import packed, reference, triton_backend
from hyenakit.ops.runtime.checks import check_optional
from hyenakit.ops.runtime.convolution import check_filter, prepare_signals
from hyenakit.ops.runtime.dispatch import Arguments, Backend, Op
from hyenakit.ops.runtime.packing.buckets import in_buckets

__all__ = ["fft_conv"]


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
    backend: str = "auto",
) -> Tensor:
    """post_gate * dropout_mask * activation(conv(x, k) + skip * x), where x = pre_gate * u.

    Args:
        u: (batch, channels, length), with any strides.
        k: (rows, taps), shorter or longer than the input. Tap 0 weighs the current position.
            Each row serves channels / rows consecutive channels.
        skip: (channels,).
        pre_gate, post_gate: shaped like `u`.
        activation: None, "gelu" (the erf form) or "silu".
        dropout_mask: (batch, channels), already scaled by 1 / (1 - p).
        k_future: (rows, any taps). Tap j weighs x[t + 1 + j], which makes the op bidirectional.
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
        pre_gate=pre_gate,
        post_gate=post_gate,
        activation=activation,
        dropout_mask=dropout_mask,
        k_future=k_future,
        segments=segments,
    )


def _prepare(
    u: Tensor,
    k: Tensor,
    skip: Tensor | None,
    *,
    pre_gate: Tensor | None,
    post_gate: Tensor | None,
    activation: str | None,
    dropout_mask: Tensor | None,
    k_future: Tensor | None,
    segments: Tensor | None,
) -> Arguments:
    u, common = prepare_signals(u, skip, pre_gate, post_gate, segments)
    check_filter("k", k, u)
    check_optional("k_future", k_future, u, rows=k.shape[0], taps=None)
    check_optional(
        "dropout_mask", dropout_mask, u, kind="any", batch=u.shape[0], channels=u.shape[1]
    )
    if activation is not None and activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be None, 'gelu' or 'silu', got {activation!r}")
    options = {"activation": activation, "dropout_mask": dropout_mask, "k_future": k_future}
    return (u, k, skip), common | options


_OP = Op(
    fft_conv,
    _prepare,
    triton=Backend(triton_backend.fft_conv, triton_backend.refuses),
    reference=Backend(in_buckets(reference.fft_conv, packed.fft_conv)),
)
