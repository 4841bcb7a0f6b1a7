"""Long convolution with an explicit filter."""

from torch import Tensor

from hyenakit.ops.checks import check_optional
from hyenakit.ops.convolution import check_filter, prepare_signals
from hyenakit.ops.dispatch import Arguments, Backend, Op
from hyenakit.ops.fft_conv import reference, triton_backend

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
) -> Arguments:
    u, gates = prepare_signals(u, skip, pre_gate, post_gate)
    check_filter("k", k, u)
    check_optional("k_future", k_future, u, rows=k.shape[0], taps=None)
    check_optional(
        "dropout_mask", dropout_mask, u, kind="any", batch=u.shape[0], channels=u.shape[1]
    )
    if activation is not None and activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be None, 'gelu' or 'silu', got {activation!r}")
    options = {"activation": activation, "dropout_mask": dropout_mask, "k_future": k_future}
    return (u, k, skip), gates | options


_OP = Op(
    fft_conv,
    _prepare,
    triton=Backend(triton_backend.fft_conv, triton_backend.refuses),
    reference=Backend(reference.fft_conv),
)
